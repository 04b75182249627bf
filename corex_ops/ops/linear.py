"""Projections of few tokens, and the gates between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corex_ops import reference
from corex_ops._library import fake, kernels
from corex_ops.formats import Weight, parts_of, parts_of_each
from corex_ops.ops import op_like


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


def best_rows(x: Tensor, weight: Weight, rough: Tensor) -> tuple[Tensor, Tensor]:
    """For x (T, H), the rows of `weight` (N, H) with the largest products, and those in fp32.

    `rough` (T, G, P) estimates all the products, that of row p · G + g at (g, p). Only the best of
    each of the G groups is multiplied. Ties go to the lowest row, and NaN loses to everything.
    """
    values, *parts = parts_of(weight)
    return kernels.best_rows(x, values, rough, *parts)


@fake("best_rows")
def _(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens = x.shape[:1]
    return x.new_empty(tokens, dtype=torch.int64), x.new_empty(tokens, dtype=torch.float32)


def _projected(x: Tensor, weights: Sequence[Tensor], options: Sequence[object]) -> Tensor:
    """`options` are the arguments from `static_weights` on, without the last that are defaults."""
    rows, gated = sum(weight.shape[0] for weight in weights), any(options[1:2])
    return x.new_empty((x.shape[0], rows // 2 if gated else rows))


fake("linear")(lambda x, weights, *rest: _projected(x, weights, rest[1:]))
fake("norm_linear")(lambda x, *rest: (_projected(x, rest[3], rest[4:]), x.new_empty(x.shape)))
sigmoid_gate = op_like(reference.sigmoid_gate, lambda x, gate: x.new_empty(x.shape))
silu_gate = op_like(reference.silu_gate, lambda x, gate: x.new_empty(x.shape))
