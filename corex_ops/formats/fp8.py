"""FP8 as checkpoints hold it: values (..., N, K), and a float32 scale for each block."""

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPE, PER_VALUE = torch.float8_e4m3fn, 1
BLOCK = 128


def dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None, wide: torch.dtype) -> Tensor:
    *outer, rows, columns = values.shape
    blocks = (*outer, -(-rows // BLOCK), -(-columns // BLOCK))
    if scales.shape != blocks:
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected {blocks}")
    scales = scales.repeat_interleave(BLOCK, dim=-2)[..., :rows, :, None]
    values = F.pad(values.to(wide), (0, -columns % BLOCK))
    return (values.unflatten(-1, (blocks[-1], BLOCK)) * scales).flatten(-2)[..., :columns]
