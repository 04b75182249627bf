"""The plugin's series in vLLM's `/metrics`.

Workers are other processes than the server. They write to memory-mapped files in the multiprocess
format of Prometheus' client, which the server reads when it is scraped.
"""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

_SHARED = "PROMETHEUS_MULTIPROC_DIR"  # With several API servers, vLLM reads this folder alone.
_ACCELERATED = "vllm:corex_accelerated", "1 if corex-ops' layers run, and 0 if vLLM's own do."


def _open(folder: str, kind: str, name: str) -> Any:
    from prometheus_client.mmap_dict import MmapedDict

    return MmapedDict(os.path.join(folder, f"{kind}_corex-{name}-{os.getpid()}.db"))


def _key(family: str, meaning: str, suffix: str = "") -> str:
    from prometheus_client.mmap_dict import mmap_key

    return mmap_key(family, family + suffix, [], [], meaning)


class Counter:
    """Counts nothing outside an engine."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._file: Any = None

    def start(self, folder: str) -> None:
        self._file = _open(folder, "counter", self._name)
        self._key = _key(f"vllm:corex_{self._name}", self._meaning, "_total")
        self._count, _ = self._file.read_value(self._key)

    def add(self) -> None:
        if self._file:
            self._count += 1
            self._file.write_value(self._key, self._count, 0.0)


fallbacks = Counter("fallbacks", "Steps that fell back. One in a CUDA graph counts at its capture.")
untuned = Counter("untuned_steps", "Steps that ran a portable kernel in place of a tuned one.")
replayed_steps = Counter("replayed_steps", "Decode steps replayed from a recording.")


def start(folder: str | None, is_accelerated: bool) -> None:
    """For a worker. On another machine than the server's it has no folder."""
    if folder and os.path.isdir(folder):
        gauge = _open(folder, "gauge_mostrecent", "accelerated")
        gauge.write_value(_key(*_ACCELERATED), float(is_accelerated), time.time())
        gauge.close()
        for counter in fallbacks, untuned, replayed_steps:
            counter.start(folder)


class _Collector:
    folder: str | None = None

    def describe(self) -> list[Any]:
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily
        from prometheus_client.multiprocess import MultiProcessCollector

        if self.folder is None:
            yield GaugeMetricFamily(*_ACCELERATED, value=0.0)
        elif os.path.isdir(self.folder):
            yield from MultiProcessCollector(None, self.folder).collect()


@cache
def _collector() -> _Collector:
    from prometheus_client import REGISTRY

    REGISTRY.register(collector := _Collector())
    return collector


def report_absence() -> None:
    """For the server of an engine in which the plugin has no part."""
    start(os.environ.get(_SHARED), is_accelerated=False)
    _collector().folder = None


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def new_folder() -> str:
    """For the server: where the workers of its engine write."""
    if shared := os.environ.get(_SHARED):
        return shared
    folder = _collector().folder = tempfile.mkdtemp(prefix="corex-ops-metrics-")
    atexit.register(_remove, folder, os.getpid())
    return folder
