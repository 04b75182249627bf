"""RMS norms."""

import torch
from torch import Tensor

from corex_ops._library import fake, kernels


def add_rms_norm(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, scaled by 1 + norm_weight, and that sum. All are (T, H)."""
    return kernels.add_rms_norm(x, residual, norm_weight, eps)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """norm(x) · weight · silu(gate), in gate's dtype. x, gate: (T, N, D). weight: (D,)."""
    return kernels.gated_rms_norm(x, gate, weight, eps)


def rms_norm_into(
    out: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> None:
    """Writes the norm of x (T, H), scaled by the plain weight, to `out`, which may be x itself.

    With `residual`, adds x to it in place and takes the norm of that sum.
    """
    kernels.rms_norm_into(out, x, residual, weight, eps)


def widen_and_square(x: Tensor) -> tuple[Tensor, Tensor]:
    """x (T, H) in fp32, and its squares."""
    return kernels.widen_and_square(x)


def apply_inverse_rms(
    x: Tensor,
    inverse: Tensor,
    weight: Tensor,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
) -> Tensor:
    """x (T, H) · inverse (T,) · (weight_offset + weight) · silu(gate).

    The result has gate's dtype, or without a gate, weight's.
    """
    return kernels.apply_inverse_rms(x, inverse, weight, weight_offset, gate)


@fake("rms_norm_into")
def _(*_: object) -> None:
    return None


@fake("widen_and_square")
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float32), x.new_empty(x.shape, dtype=torch.float32)


@fake("apply_inverse_rms")
def _(
    x: Tensor, inverse: Tensor, weight: Tensor, offset: float = 0.0, gate: Tensor | None = None
) -> Tensor:
    return (weight if gate is None else gate).new_empty(x.shape)


@fake("add_rms_norm")
def _(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@fake("gated_rms_norm")
def _(x: Tensor, gate: Tensor, *_: object) -> Tensor:
    return gate.new_empty(gate.shape)
