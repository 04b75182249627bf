"""What every side can do, and the timing method that they share."""

import random
import statistics
import time
from abc import ABC, abstractmethod

Tokens = list[int]

_DECODE_PROMPT, _SHORT_RUN, _REPEATS = 16, 8, 3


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

    def _seconds(self, batch: int, prompt: int, new: int) -> float:
        times = []
        for _ in range(1 + _REPEATS):
            prompts = self.random_prompts(batch, prompt)
            start = time.perf_counter()
            self.generate(prompts, new)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def decode_ms(self, batch: int, steps: int) -> float:
        """A step's time, as the difference between a long run and a short one."""
        long = self._seconds(batch, _DECODE_PROMPT, _SHORT_RUN + steps)
        return (long - self._seconds(batch, _DECODE_PROMPT, _SHORT_RUN)) / steps * 1e3

    def prefill_ms(self, tokens: int) -> float:
        return self._seconds(1, tokens, 1) * 1e3
