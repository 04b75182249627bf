"""Records a function's GPU work, its replays of other CUDA graphs included, to be played again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model_patches.capture import no_waits
from model_patches.engine import patches

Graphs = list[torch.cuda.CUDAGraph]


class _OnlyDeviceWork(TorchDispatchMode):
    """A copy from the host would repeat the recorded step's values for good."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        tensors = [value for value in tree_leaves((args, options)) if isinstance(value, Tensor)]
        places = {t.device.type for t in tensors if t.is_cuda or t.dim() > 0}
        if target := options.get("device"):
            places.add(torch.device(target).type)
        if len(places) > 1:
            raise RuntimeError(f"{op} moves data between the host and the GPU")
        return op(*args, **options)


class Recorder:
    """Its recordings share their memory, so the results of one last until another is played."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._keeps_pool: torch.cuda.CUDAGraph | None = None  # It ends with its last graph.

    def record(self, work: Callable[[], object]) -> Graphs:
        """Nothing runs on the GPU, so after a RuntimeError `work` can still be called as usual."""
        graphs: Graphs = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="relaxed")

        def splice_in(graph: torch.cuda.CUDAGraph) -> None:
            graphs[-1].capture_end()
            graphs.append(graph)
            begin()

        with torch.cuda.stream(self._stream), no_waits(), patches.GRAPH_REPLAY.applied(splice_in):
            begin()
            try:
                with _OnlyDeviceWork():
                    work()
            finally:
                graphs[-1].capture_end()
                self._keeps_pool = graphs[-1]
        return graphs


def play(graphs: Graphs) -> None:
    for graph in graphs:
        graph.replay()
