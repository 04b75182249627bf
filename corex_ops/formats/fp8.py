"""FP8 as checkpoints hold it: values (..., N, K), and a float32 scale for each block or row."""

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPE, PER_VALUE = torch.float8_e4m3fn, 1
BLOCK = 128
LOW_BLOCKS = (32, 64)  # the rows that a block may have instead, if they divide the matrix's


def dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None, wide: torch.dtype) -> Tensor:
    *outer, rows, columns = values.shape
    if scales.shape == (*outer, rows, 1):
        return values.to(wide) * scales
    height = next((low for low in LOW_BLOCKS if scales.shape[-2:-1] == (rows / low,)), BLOCK)
    blocks = (*outer, -(-rows // height), -(-columns // BLOCK))
    if scales.shape != blocks:
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected {blocks}")
    scales = scales.repeat_interleave(height, dim=-2)[..., :rows, :, None]
    values = F.pad(values.to(wide), (0, -columns % BLOCK))
    return (values.unflatten(-1, (blocks[-1], BLOCK)) * scales).flatten(-2)[..., :columns]
