"""Times calls with cold caches: by the clock on a CPU, and inside a CUDA graph on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

import corex_ops
from model_patches.capture import no_waits

Call = Callable[[], object]

_SWEEP_BYTES = {"cpu": 512 << 20, "cuda": 2 << 30}
_ROW = 2048
_EVICTING_BYTES = 512 << 20  # of that buffer, between passes
_PASSES, _PATIENCE_SECONDS = 7, {"cpu": 0.15, "cuda": 0.005}


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._sweep = torch.ones(_SWEEP_BYTES[device.type] // 4, device=device)
        self._evict = self._sweep[: _EVICTING_BYTES // 4].sum
        self._patience = _PATIENCE_SECONDS[device.type]
        # cuBLAS sets itself up for each stream, which it must not do during a capture.
        self._stream = torch.cuda.Stream() if self._on_gpu else None

    def bytes_per_second(self) -> float:
        """The best of three ways through a buffer that is larger than any cache."""
        first, second = self._sweep.chunk(2)
        matrix = self._sweep.view(torch.bfloat16).view(-1, _ROW)
        row = matrix[:1].clone()
        ways = (
            self._sweep.sum,
            partial(first.copy_, second),
            partial(corex_ops.linear, row, [matrix]),
        )
        return self._sweep.nbytes / min(self.microseconds([way])[0] for way in ways) * 1e6

    def microseconds(self, calls: Sequence[Call]) -> tuple[float, bool]:
        """The median time of a call, and whether the host's launches are part of it on a GPU."""

        def each() -> None:
            for call in calls:
                call()

        if not self._on_gpu:
            calls[0]()
            return self._median(each) / len(calls), False
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            each()
            torch.cuda.synchronize()
            graph = self._capture(each)
            return self._median(graph.replay if graph else each) / len(calls), graph is None

    def _capture(self, run: Call) -> "torch.cuda.CUDAGraph | None":
        """None if `run` waits for the device, which a graph cannot hold."""
        graph = torch.cuda.CUDAGraph()
        with suppress(RuntimeError), no_waits():
            graph.capture_begin()
            try:
                run()
            finally:
                graph.capture_end()
            return graph
        return None

    def _median(self, run: Call) -> float:
        times: list[float] = []
        deadline = time.perf_counter() + self._patience
        while len(times) < 3 or (len(times) < _PASSES and time.perf_counter() < deadline):
            # This empties the caches. It also keeps a GPU busy while the host launches the graph.
            self._evict()
            times.append(self._once(run))
        return statistics.median(times)

    def _once(self, run: Call) -> float:
        if not self._on_gpu:
            began = time.perf_counter()
            run()
            return (time.perf_counter() - began) * 1e6
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3
