"""The two collectives of data parallelism that vLLM has for GPUs alone, from those it has here."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class CorexCpuCommunicator(CpuCommunicator):
    """Rank r has `sizes[r]` rows."""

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
