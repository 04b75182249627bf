"""Projections of few tokens, and the gates between them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from corex_ops._library import fake, kernels
from corex_ops.formats import Weight, parts_of_each


def linear(
    x: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None = None,
    static_weights: bool = False,
    gated: bool = False,
    invariant: bool = False,
    fp8_inputs: bool = False,
) -> Tensor:
    """x (T, H) times one to four weights (N, H), their outputs side by side.

    If `gated`, a weight is (2N, H), gate rows then up rows, and gives silu(gate) · up. With
    `fp8_inputs`, a chip with FP8 tensor cores may round x to FP8 for the weights that are FP8.
    """
    values, *parts = parts_of_each(weights, fp8_inputs)
    return kernels.linear(x, values, bias, static_weights, gated, invariant, *parts)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weights: Sequence[Weight],
    static_weights: bool = False,
    gated: bool = False,
    invariant: bool = False,
    fp8_inputs: bool = False,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm`, then `linear`. Returns the projections and x + residual."""
    values, *parts = parts_of_each(weights, fp8_inputs)
    options = static_weights, gated, invariant, *parts
    return kernels.norm_linear(x, residual, norm_weight, eps, values, *options)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x · sigmoid(gate). Both are (T, N, D)."""
    return kernels.sigmoid_gate(x, gate)


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x · silu(gate). Both are (T, N, D)."""
    return kernels.silu_gate(x, gate)


def _projected(
    x: Tensor,
    weights: Sequence[Tensor],
    static_weights: bool = False,
    gated: bool = False,
    *_: object,
) -> Tensor:
    rows = sum(weight.shape[0] for weight in weights)
    return x.new_empty((x.shape[0], rows // 2 if gated else rows))


@fake("linear")
def _(x: Tensor, weights: list[Tensor], bias: object = None, *options: Any) -> Tensor:
    return _projected(x, weights, *options)


@fake("norm_linear")
def _(
    x: Tensor,
    residual: object,
    norm_weight: object,
    eps: float,
    weights: list[Tensor],
    *options: Any,
) -> tuple[Tensor, Tensor]:
    return _projected(x, weights, *options), x.new_empty(x.shape)


@fake("sigmoid_gate")
@fake("silu_gate")
def _(x: Tensor, gate: Tensor) -> Tensor:
    return x.new_empty(x.shape)
