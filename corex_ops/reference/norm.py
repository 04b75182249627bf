"""RMS norms."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """x in the dtype that sums are taken in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalized(x: Tensor, eps: float) -> Tensor:
    x = widen(x)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, scaled by 1 + norm_weight, and that sum. All are (T, H)."""
    total = x.clone() if residual is None else x + residual
    return (normalized(total, eps) * (1 + widen(norm_weight))).to(x.dtype), total


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """norm(x) · weight · silu(gate), in gate's dtype. x, gate: (T, N, D). weight: (D,)."""
    return (normalized(x, eps) * widen(weight) * F.silu(widen(gate))).to(gate.dtype)


def rms_norm_into(
    out: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> None:
    """Writes the norm of x (T, H), scaled by the plain weight, to `out`, which may be x itself.

    With `residual`, adds x to it in place and takes the norm of that sum.
    """
    out.copy_(normalized(x if residual is None else residual.add_(x), eps) * widen(weight))


def widen_and_square(x: Tensor) -> tuple[Tensor, Tensor]:
    """x (T, H) in fp32, and its squares."""
    return widen(x).clone(), widen(x).square()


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
    out = widen(x) * inverse[:, None] * (weight_offset + widen(weight))
    return out.to(weight.dtype) if gate is None else (out * F.silu(widen(gate))).to(gate.dtype)
