"""The collectives that vLLM has for GPUs alone, from those it has here."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from model_patches import flags


class CorexCpuCommunicator(CpuCommunicator):
    """Rank r has `sizes[r]` rows."""

    def all_reduce(self, input_: Tensor) -> Tensor:
        if not flags._BATCH_INVARIANT:
            return super().all_reduce(input_)
        # gloo starts each part of a tensor at another rank, so a row's sum depends on its place.
        first, *others = self.all_gather(input_[None].contiguous(), 0)
        return sum(others, first)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, list):
            return [self._gathered(tensor, dim, sizes) for tensor in input_]
        return self._gathered(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]

    def _gathered(self, tensor: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        rows = tensor.movedim(dim, 0)
        sizes = sizes or [len(rows)] * self.world_size
        padded = F.pad(rows, [0, 0] * (rows.dim() - 1) + [0, max(sizes) - len(rows)])
        parts = self.all_gather(padded.contiguous(), 0).chunk(self.world_size)
        return torch.cat([part[:n] for part, n in zip(parts, sizes, strict=True)]).movedim(0, dim)
