"""RMS norms."""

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


@fake("add_rms_norm")
def _(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@fake("gated_rms_norm")
def _(x: Tensor, gate: Tensor, *_: object) -> Tensor:
    return gate.new_empty(gate.shape)
