"""The formats of weights, a module each. docs/quantization.md has the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corex_ops.formats import fp8, int4, nvfp4

# Each module has DTYPE and PER_VALUE, the elements in one of its values, and `dequantize`.
FORMATS: dict[str, Any] = {"fp8": fp8, "int4": int4, "nvfp4": nvfp4}


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedWeight:
    """A matrix (N, K), or a stack of them, that the ops take wherever they take a weight.

    Without a `format`, uint8 values are "int4", as `pack_int4` makes them, and others are "fp8":
    float8_e4m3fn `values` (..., N, K), times float32 `scales` for blocks of 128 by 128, or
    (..., N, 1) for rows. `pack_nvfp4` makes "nvfp4".
    """

    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    format: str = ""

    def __post_init__(self) -> None:
        if not self.format:
            object.__setattr__(self, "format", "int4" if self.values.dtype == int4.DTYPE else "fp8")
        elif self.format not in FORMATS:
            raise ValueError(f"format is {self.format!r}; expected {' or '.join(FORMATS)}")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it stands for."""
        *outer, last = self.values.shape
        return (*outer, last * FORMATS[self.format].PER_VALUE)

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        """Some matrices of a stack."""
        if self.values.dim() < 3:
            raise IndexError("a quantized matrix cannot be indexed; expected a stack of them")
        # Not every device can index FP8.
        values = self.values.view(torch.uint8)[index].view(self.values.dtype)
        zeros = None if self.zeros is None else self.zeros[index]
        return QuantizedWeight(values, self.scales[index], zeros, self.format)


Weight = Tensor | QuantizedWeight


def pack_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> QuantizedWeight:
    """The weight (codes - zeros) · scales, in the layout that the kernels read.

    `codes` (..., N, K) and `zeros` are uint8 from 0 to 15, and without `zeros` each is 8. `scales`
    has the activations' dtype. Both are (..., N, K / group), for a group of 32, 64 or 128.
    """
    return QuantizedWeight(*int4.pack(codes, scales, zeros), "int4")


def pack_nvfp4(codes: Tensor, scales: Tensor, row_scales: Tensor) -> QuantizedWeight:
    """The weight codes · scales · row_scales, in the layout that the kernels read.

    `codes` (..., N, K / 2) is uint8 with two e2m1 numbers each, the first in the low bits, and K is
    a multiple of 32. `scales` (..., N, K / 16) is float8_e4m3fn, and not negative. `row_scales` is
    float32: (..., N), or one number.
    """
    return QuantizedWeight(*nvfp4.pack(codes, scales, row_scales), format="nvfp4")


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight that a quantized one stands for, in `dtype`. A plain one comes back as it is."""
    if not isinstance(weight, QuantizedWeight):
        return weight
    form, wide = FORMATS[weight.format], torch.promote_types(dtype, torch.float32)
    if weight.values.dtype != form.DTYPE:
        raise ValueError(f"values has dtype {weight.values.dtype}; expected {form.DTYPE}")
    return form.dequantize(weight.values, weight.scales, weight.zeros, wide).to(dtype)


def formats_of(weights: Sequence[Any]) -> tuple[str, ...]:
    """Of those that are quantized, each once."""
    found = [weight.format for weight in weights if isinstance(weight, QuantizedWeight)]
    return tuple([name for name in FORMATS if name in found]) if found else ()


def parts_of(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
    """Values, scales, zeros and format, as `torch.ops.corex` takes them."""
    if isinstance(weight, QuantizedWeight):
        return weight.values, weight.scales, weight.zeros, weight.format
    return weight, None, None, "plain"


def parts_of_each(weights: Sequence[Weight], fp8_inputs: bool) -> tuple[Any, ...]:
    """The values, and then the arguments that end an op of several weights."""
    if not formats_of(weights):
        return weights, None, None, fp8_inputs, " ".join(["plain"] * len(weights))
    values, scales, zeros, names = zip(*[parts_of(weight) for weight in weights], strict=True)
    return list(values), list(scales), list(zeros), fp8_inputs, " ".join(names)
