"""The recordings of one part of a step, which outlast the batches that they were made for."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from model_patches import paths
from model_patches.engine.steady import graphs
from model_patches.engine.steady.rules import say_not_recorded

# A recording costs about two steps of the host's time, which a rare kind of step would not repay.
STEPS_BEFORE_RECORDING = 3
_MOST_KINDS = 512  # Clients choose their counts of log-probabilities, and each is a kind.

Kept = dict[str, Any]


class Recordings:
    def __init__(self, what: str) -> None:
        self._what = what
        self._steps: Counter[Hashable] = Counter()
        self._recorded: dict[Hashable, tuple[graphs.Recording, Kept]] = {}

    @cached_property
    def _recorder(self) -> graphs.Recorder:
        return graphs.Recorder()

    def _record(self, kind: Hashable, work: Callable[[Kept], object]) -> None:
        if len(self._recorded) == _MOST_KINDS:
            say_not_recorded(f"a {self._what}", f"{_MOST_KINDS} other kinds are recorded")
            return
        kept: Kept = {}
        try:
            self._recorded[kind] = self._recorder.record(lambda: work(kept)), kept
        except RuntimeError as error:
            say_not_recorded(f"a {self._what}", str(error).partition("\n")[0])

    def play(self, kind: Hashable, work: Callable[[Kept], object]) -> Kept | None:
        """Gives what `work` kept when it was recorded, or None if the caller must do it itself."""
        self._steps[kind] += 1
        if self._steps[kind] == STEPS_BEFORE_RECORDING:
            self._record(kind, work)
        if kind not in self._recorded:
            return None
        paths.count(self._what, "played")
        recording, kept = self._recorded[kind]
        graphs.play(recording)
        return kept
