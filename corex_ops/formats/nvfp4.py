"""NVFP4: bytes (..., N, K / 2), and words of scales (..., N / 4, K / 16 + 4).

kernels/formats/nvfp4.h says why they lie as they do.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPE, PER_VALUE = torch.uint8, 2
BLOCK, COLUMN_UNIT = 16, 32
# For each pair of a word, where its first code has its bits, the lowest first.
_PLACES = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))
_BOOST = 128  # A block's scale times this is a normal fp16, whose top bits fit a byte.


def _place(pair: int, bit: int) -> int:
    """In a word, of a bit of the byte that holds a pair's two codes."""
    return (_PLACES[pair][bit % 4] + bit // 4 * 16) % 32


def values_of(codes: Tensor, wide: torch.dtype) -> Tensor:
    """The numbers (..., 2n) in bytes (..., n) as checkpoints hold them: the low nibble first."""
    # 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A CUDA graph could not copy them from the host.
    code = torch.arange(8, device=codes.device)
    halves = torch.where(code < 4, code, (2 + code % 2) << (code // 2 - 1).clamp(min=0))
    signed = torch.cat([halves, -halves]).to(wide) / 2
    pairs = torch.stack([signed.repeat(16), signed.repeat_interleave(16)], dim=1)
    return pairs.index_select(0, codes.flatten().int()).view(*codes.shape[:-1], 2 * codes.shape[-1])


def _check(codes: Tensor, scales: Tensor, row_scales: Tensor) -> None:
    parts = {
        "codes": (codes, DTYPE),
        "scales": (scales, torch.float8_e4m3fn),
        "row_scales": (row_scales, torch.float32),
    }
    for name, (part, dtype) in parts.items():
        if part.dtype != dtype:
            raise ValueError(f"{name} has dtype {part.dtype}; expected {dtype}")
    if codes.dim() < 2 or codes.shape[-1] * PER_VALUE % COLUMN_UNIT:
        raise ValueError(
            f"codes has shape {tuple(codes.shape)}; expected rows of a multiple of 16 bytes"
        )
    *outer, columns = codes.shape
    if scales.shape != (blocks := (*outer, columns * PER_VALUE // BLOCK)):
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected {blocks}")
    if row_scales.dim() and row_scales.shape != (*outer,):
        raise ValueError(f"row_scales has shape {tuple(row_scales.shape)}; expected {(*outer,)}")
    if scales.device.type != "meta" and (scales.view(torch.uint8) >= 0x7F).any():
        raise ValueError("scales holds NaN or a negative number")


def pack(codes: Tensor, scales: Tensor, row_scales: Tensor) -> tuple[Tensor, Tensor]:
    _check(codes, scales, row_scales)
    # The packed scales have no zero, so such a block's codes say it.
    is_live = scales.view(torch.uint8)[..., None] != 0
    pairs = (codes.unflatten(-1, (-1, BLOCK // 2)) * is_live).flatten(-2).unflatten(-1, (-1, 4, 4))
    every_byte = torch.arange(256, dtype=torch.int32, device=codes.device)
    words = torch.zeros_like(pairs[..., 0, :], dtype=torch.int32).contiguous()
    for pair in range(4):
        spread = torch.stack([(every_byte >> bit & 1) << _place(pair, bit) for bit in range(8)])
        words |= spread.sum(0, dtype=torch.int32)[pairs[..., pair, :].int()]

    spare = -codes.shape[-2] % 4
    tops = ((scales.to(torch.float16) * _BOOST).view(torch.int16) >> 7).to(torch.uint8)
    tops = F.pad(tops, (0, 0, 0, spare)).unflatten(-2, (-1, 4)).unflatten(-1, (-1, 2))
    factors = F.pad(row_scales.expand(codes.shape[:-1]) * _BOOST, (0, spare)).unflatten(-1, (-1, 4))
    parts = tops.transpose(-3, -2).flatten(-3), factors
    packed = torch.cat([part.contiguous().view(torch.int32) for part in parts], dim=-1)
    return words.flatten(-2).view(DTYPE), packed


def dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None, wide: torch.dtype) -> Tensor:
    *outer, rows, columns = *values.shape[:-1], PER_VALUE * values.shape[-1]
    if scales.shape != (fours := (*outer, -(-rows // 4), columns // BLOCK + 4)):
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected {fours}")
    if scales.dtype != torch.int32:
        raise ValueError(f"scales has dtype {scales.dtype}; expected torch.int32")
    words = values.unflatten(-1, (-1, 4, 4))
    pairs = torch.zeros_like(words)
    for pair in range(4):
        for bit in range(8):
            byte, place = divmod(_place(pair, bit), 8)
            pairs[..., pair, :] |= (words[..., byte] >> place & 1) << bit
    tops = scales[..., :-4].contiguous().view(torch.uint8).unflatten(-1, (-1, 4, 2))
    tops = tops.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., :rows, :]
    blocks = (tops.to(torch.int16) << 7).view(torch.float16).to(wide) / _BOOST**2
    factors = scales[..., -4:].contiguous().view(torch.float32).flatten(-2)[..., :rows, None]
    codes = values_of(pairs.flatten(-3), wide).unflatten(-1, (-1, BLOCK))
    return (codes * blocks[..., None]).flatten(-2) * factors
