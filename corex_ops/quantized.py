"""Weights in FP8 and in four bits. docs/quantization.md has the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_BLOCK = 128
INT4_GROUPS = (32, 64, 128)
_SYMMETRIC_ZERO = 8


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedWeight:
    """A matrix (N, K), or a stack of them, that the ops take wherever they take a weight.

    FP8 is as checkpoints hold it: float8_e4m3fn `values` (..., N, K), times float32 `scales` with
    one for each block of 128 by 128. `pack_int4` makes the other kind.
    """

    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None

    @property
    def format(self) -> str:
        return "int4" if self.values.dtype == torch.uint8 else "fp8"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it stands for."""
        *outer, last = self.values.shape
        return (*outer, 2 * last if self.format == "int4" else last)

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        """Some matrices of a stack."""
        if self.values.dim() < 3:
            raise IndexError("a quantized matrix cannot be indexed; expected a stack of them")
        # Not every device can index FP8.
        values = self.values.view(torch.uint8)[index].view(self.values.dtype)
        zeros = None if self.zeros is None else self.zeros[index]
        return QuantizedWeight(values, self.scales[index], zeros)


Weight = Tensor | QuantizedWeight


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


def pack_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> QuantizedWeight:
    """The weight (codes - zeros) · scales, in the layout that the kernels read.

    `codes` (..., N, K) and `zeros` are uint8 from 0 to 15, and without `zeros` each is 8. `scales`
    has the activations' dtype. Both are (..., N, K / group), for a group of 32, 64 or 128.
    """
    _check_codes("codes", codes)
    *outer, columns = codes.shape
    fitting = [(*outer, columns // group) for group in INT4_GROUPS if columns % group == 0]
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
    return QuantizedWeight(_two_to_a_byte(_turned(codes, 4)), scales.mT.contiguous(), zeros)


def _from_fp8(weight: QuantizedWeight, wide: torch.dtype) -> Tensor:
    *outer, rows, columns = weight.shape
    blocks = (*outer, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
    if weight.scales.shape != blocks:
        raise ValueError(f"scales has shape {tuple(weight.scales.shape)}; expected {blocks}")
    scales = weight.scales.repeat_interleave(FP8_BLOCK, dim=-2)[..., :rows, :, None]
    values = F.pad(weight.values.to(wide), (0, -columns % FP8_BLOCK))
    return (values.unflatten(-1, (blocks[-1], FP8_BLOCK)) * scales).flatten(-2)[..., :columns]


def _from_int4(weight: QuantizedWeight, wide: torch.dtype) -> Tensor:
    *outer, rows, columns = weight.shape
    fitting = [(*outer, columns // size, rows) for size in INT4_GROUPS if columns % size == 0]
    if weight.scales.shape not in fitting:
        raise ValueError(
            f"scales has shape {tuple(weight.scales.shape)}; expected one of {fitting}"
        )
    scales = weight.scales.mT[..., None]
    groups = scales.shape[-2]
    codes = _turned(_one_to_a_byte(weight.values), 8).to(wide)
    codes = codes.unflatten(-1, (groups, columns // max(groups, 1)))
    if weight.zeros is None:
        return ((codes - _SYMMETRIC_ZERO) * scales).flatten(-2)
    return ((codes - _one_to_a_byte(weight.zeros)[..., :rows].mT[..., None]) * scales).flatten(-2)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight that a quantized one stands for, in `dtype`. A plain one comes back as it is."""
    if not isinstance(weight, QuantizedWeight):
        return weight
    widen = _from_int4 if weight.format == "int4" else _from_fp8
    return widen(weight, torch.promote_types(dtype, torch.float32)).to(dtype)


def formats_of(weights: Sequence[Any]) -> tuple[str, ...]:
    """Of those that are quantized, each once."""
    found = [weight.format for weight in weights if isinstance(weight, QuantizedWeight)]
    return tuple([name for name in ("fp8", "int4") if name in found]) if found else ()


def parts_of(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Values, scales and zeros, as `torch.ops.corex` takes them."""
    if isinstance(weight, QuantizedWeight):
        return weight.values, weight.scales, weight.zeros
    return weight, None, None


def parts_of_each(weights: Sequence[Weight]) -> tuple[Any, Any, Any]:
    """The same as three lists. If all are plain, the last two are None."""
    if not formats_of(weights):
        return weights, None, None
    values, scales, zeros = zip(*[parts_of(weight) for weight in weights], strict=True)
    return list(values), list(scales), list(zeros)
