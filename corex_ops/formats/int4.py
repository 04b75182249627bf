"""Four bits: bytes (..., N, K / 2), scales (..., K / group, N), and optional zero points."""

import torch
from torch import Tensor

DTYPE, PER_VALUE = torch.uint8, 2
GROUPS = (32, 64, 128)
_SYMMETRIC_ZERO = 8


def _check_codes(name: str, codes: Tensor) -> None:
    if codes.dtype != torch.uint8:
        raise ValueError(f"{name} has dtype {codes.dtype}; expected torch.uint8")
    if codes.device.type != "meta" and (too_large := codes > 15).any():
        raise ValueError(f"{name} holds {int(codes[too_large][0])}; expected 0 to 15")


def _two_to_a_byte(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def _one_to_a_byte(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def _turned(codes: Tensor, rows: int) -> Tensor:
    """Each 32 codes of a row, read as a table of `rows` rows and transposed."""
    return codes.unflatten(-1, (codes.shape[-1] // 32, rows, 32 // rows)).mT.flatten(-3)


def pack(
    codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    _check_codes("codes", codes)
    *outer, columns = codes.shape
    fitting = [(*outer, columns // group) for group in GROUPS if columns % group == 0]
    if not outer or scales.shape not in fitting:
        raise ValueError(
            f"scales has shape {tuple(scales.shape)} and codes {tuple(codes.shape)}; "
            "expected a scale for each 32, 64 or 128 codes of a row"
        )
    if zeros is not None:
        _check_codes("zeros", zeros)
        if zeros.shape != scales.shape:
            raise ValueError(
                f"zeros has shape {tuple(zeros.shape)}; expected {tuple(scales.shape)}, as scales"
            )
        zeros = zeros.mT
        padding = torch.zeros_like(zeros[..., : outer[-1] % 2])
        zeros = _two_to_a_byte(torch.cat([zeros, padding], dim=-1))
    return _two_to_a_byte(_turned(codes, 4)), scales.mT.contiguous(), zeros


def dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None, wide: torch.dtype) -> Tensor:
    *outer, rows, columns = *values.shape[:-1], PER_VALUE * values.shape[-1]
    fitting = [(*outer, columns // size, rows) for size in GROUPS if columns % size == 0]
    if scales.shape not in fitting:
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected one of {fitting}")
    scales = scales.mT[..., None]
    groups = scales.shape[-2]
    codes = _turned(_one_to_a_byte(values), 8).to(wide)
    codes = codes.unflatten(-1, (groups, columns // max(groups, 1)))
    if zeros is None:
        return ((codes - _SYMMETRIC_ZERO) * scales).flatten(-2)
    return ((codes - _one_to_a_byte(zeros)[..., :rows].mT[..., None]) * scales).flatten(-2)
