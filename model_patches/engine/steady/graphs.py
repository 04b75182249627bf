"""Records a function's GPU work to be played again, with its collectives and its own graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.utils.torch_utils import weak_ref_tensor

from model_patches.capture import no_waits
from model_patches.engine import patches

Recording = list[Callable[[], object]]  # CUDA graphs, and what runs between them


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
    """Its recordings share their memory, so the results of one last until another is played.

    No collective is captured. vLLM's custom all-reduce would have all ranks register the graph's
    buffers together. This way a rank makes the same calls whether or not it plays a recording.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: Any = None  # the latest, which also keeps the pool alive
        self._parts: Recording = []
        self._replay = patches.GRAPH_REPLAY.current()
        self._all_reduce = patches.ALL_REDUCE.current()
        self._all_gather = patches.ALL_GATHER.current()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        self._graph = graph

    def _end(self) -> None:
        self._graph.capture_end()
        self._parts.append(partial(self._replay, self._graph))

    def _put_between(self, call: Callable[[], object]) -> None:
        self._end()
        self._parts.append(call)
        self._begin()

    def _put_collective(
        self, collective: Callable[[Tensor], Tensor], part: Tensor, shape: list[int]
    ) -> Tensor:
        whole = part.new_empty(shape)
        # The pool keeps both in place. Owning them would keep megabytes from other recordings.
        source, target = weak_ref_tensor(part), weak_ref_tensor(whole)
        self._put_between(lambda: target.copy_(collective(source)))
        return whole

    def record(self, work: Callable[[], object]) -> Recording:
        """Nothing runs on the GPU, so after a RuntimeError `work` can still be called as usual."""

        def replay(graph: torch.cuda.CUDAGraph) -> None:
            self._put_between(partial(self._replay, graph))

        def all_reduce(group: Any, part: Tensor) -> Tensor:
            if group.world_size == 1:
                return part
            return self._put_collective(partial(self._all_reduce, group), part, list(part.shape))

        def all_gather(group: Any, part: Tensor, dim: int = -1) -> Tensor:
            if group.world_size == 1:
                return part
            shape = list(part.shape)
            shape[dim] *= group.world_size
            return self._put_collective(partial(self._all_gather, group, dim=dim), part, shape)

        self._parts = []
        with (
            torch.cuda.stream(self._stream),
            no_waits(),
            patches.GRAPH_REPLAY.applied(replay),
            patches.ALL_REDUCE.applied(all_reduce),
            patches.ALL_GATHER.applied(all_gather),
        ):
            self._begin()
            try:
                with _OnlyDeviceWork():
                    work()
            finally:
                self._end()
        return self._parts


def play(recording: Recording) -> None:
    for part in recording:
        part()
