"""What every side can do, and the timing method that they share."""

import random
import time
from abc import ABC, abstractmethod

Tokens = list[int]

DECODE_PROMPT, _SHORT_RUN, _REPEATS = 16, 8, 3


class Engine(ABC):
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._random = random.Random(0)

    @abstractmethod
    def generate(self, prompts: list[Tokens], new: int) -> list[Tokens]:
        """Exactly `new` greedy tokens for each prompt, as one batch."""

    @abstractmethod
    def score(self, sequences: list[Tokens], new: int) -> list[list[float]]:
        """The log-probability of each token but the first. The last `new` go one a step."""

    def random_prompts(self, count: int, length: int) -> list[Tokens]:
        # The end of the vocabulary holds special and unused ids. Fresh prompts miss every cache.
        ids = range(self._vocabulary * 4 // 5)
        return [self._random.choices(ids, k=length) for _ in range(count)]

    def steps_to_generate(self, prompts: list[Tokens], new: int) -> int:
        self.generate(prompts, new)
        return new

    def _median_run(self, batch: int, prompt: int, new: int) -> tuple[float, int]:
        """Its seconds and its steps."""
        runs = []
        for _ in range(1 + _REPEATS):
            prompts = self.random_prompts(batch, prompt)
            start = time.perf_counter()
            steps = self.steps_to_generate(prompts, new)
            runs.append((time.perf_counter() - start, steps))
        return sorted(runs[1:])[_REPEATS // 2]

    def decode_ms(self, batch: int, steps: int, prompt: int = DECODE_PROMPT) -> float:
        """A step's time, as the difference between a long run and a short one."""
        long, many = self._median_run(batch, prompt, _SHORT_RUN + steps)
        short, few = self._median_run(batch, prompt, _SHORT_RUN)
        return (long - short) / max(1, many - few) * 1e3

    def prefill_ms(self, tokens: int) -> float:
        return self._median_run(1, tokens, 1)[0] * 1e3
