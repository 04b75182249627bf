"""What every side can do."""

import random
from abc import ABC, abstractmethod

Tokens = list[int]
Output = tuple[str, Tokens, bool]  # a request's name, its new tokens, and whether they end it


class UnsupportedError(Exception):
    """This side has no such feature, which is no fault."""


class Engine(ABC):
    waited = 0.0  # seconds, for a GPU's tokens so far, if that can be seen from here

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._random = random.Random(0)
        self.hits: dict[str, int] = {}  # by request, the tokens of its prompt that were cached

    @abstractmethod
    def score(self, sequences: list[Tokens], new: int) -> list[list[float]]:
        """The log-probability of each token but the first. The last `new` go one a step."""

    @abstractmethod
    def submit(self, prompt: Tokens, new: int, **style: bool) -> str:
        """Queues and names a request: perhaps `sampled`, `structured`, `cached`, or `mixed`."""

    @abstractmethod
    def advance(self) -> list[Output]:
        """One step, which may give nothing."""

    @abstractmethod
    def cancel(self) -> None:
        """Drops every request."""

    def cache_tokens(self) -> int | None:
        return None

    def random_prompts(self, count: int, length: int) -> list[Tokens]:
        # The end of the vocabulary holds special and unused ids. Fresh prompts miss every cache.
        ids = range(self._vocabulary * 4 // 5)
        return [self._random.choices(ids, k=length) for _ in range(count)]
