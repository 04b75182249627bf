"""Routing and direct-routed experts.

w13 is (E, 2I, H), gate rows then up rows, and w2 is (E, H, I). A negative id skips its route.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from corex_ops._library import fake, kernels
from corex_ops.formats import Weight, parts_of, parts_of_each


def topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The fp32 weights and int32 ids (T, K) of each token's most likely experts, largest first."""
    return kernels.topk_softmax(logits, top_k, renormalize)


def experts_up(
    x: Tensor, w13: Weight, ids: Tensor, gated: bool = True, static_weights: bool = False
) -> Tensor:
    """x (T, H) through experts `ids` (T, K): silu(gate) · up as (T, K, I), or both (T, K, 2I)."""
    values, *parts = parts_of(w13)
    return kernels.experts_up(x, values, ids, gated, static_weights, *parts)


def experts_down(
    activated: Tensor, w2: Weight, ids: Tensor, weights: Tensor, static_weights: bool = False
) -> Tensor:
    """The down projections of `activated` (T, K, I), summed as `serial_float` into (T, H)."""
    values, *parts = parts_of(w2)
    return kernels.experts_down(activated, values, ids, weights, static_weights, *parts)


def reduce_experts(outputs: Tensor, weights: Tensor, order: str = "serial_float") -> Tensor:
    """The sum over K of outputs (T, K, H) times weights (T, K), exact to the bit on every device.

    `order` is serial_float, tree_float, serial_half or unrounded.
    """
    return kernels.reduce_experts(outputs, weights, order)


def fused_moe(
    x: Tensor,
    router: Weight,
    w13: Weight,
    w2: Weight,
    shared: Sequence[Weight],
    top_k: int,
    renormalize: bool,
    static_weights: bool = False,
    first_expert: int | None = None,
    invariant: bool = False,
    fp8_inputs: bool = False,
) -> Tensor:
    """The whole block on x (T, H), with `router` (E, H).

    `shared` is empty, or the shared expert's gate (1, H), w13 (2S, H) and w2 (H, S). With
    `first_expert`, w13 and w2 hold one rank's experts from that one on, and the others add nothing.
    `fp8_inputs` is as in `linear`, for the experts, whose outputs may then be held in eight bits.
    """
    values, *parts = parts_of_each([router, w13, w2, *shared], fp8_inputs)
    block = *values[:3], values[3:], top_k, renormalize
    return kernels.fused_moe(x, *block, static_weights, first_expert, invariant, *parts)


def norm_fused_moe(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    router: Weight,
    w13: Weight,
    w2: Weight,
    shared: Sequence[Weight],
    top_k: int,
    renormalize: bool,
    static_weights: bool = False,
    upcoming: Weight | None = None,
    padding: Tensor | None = None,
    first_expert: int | None = None,
    invariant: bool = False,
    fp8_inputs: bool = False,
    next_norm_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm`, then `fused_moe`. Returns the block's output and x + residual.

    `upcoming` is the next projection's weight. It changes no result: a GPU fetches part of it into
    its cache while the routing leaves memory idle. A token that is true in `padding` (T,) goes to
    the shared expert alone. With `next_norm_weight`, the result is that of `add_rms_norm` on both
    tensors, to the bit, which for many tokens saves a GPU a launch.
    """
    values, *parts = parts_of_each([router, w13, w2, *shared], fp8_inputs)
    block = *values[:3], values[3:], top_k, renormalize
    ahead = None if upcoming is None else parts_of(upcoming)[0]
    options = static_weights, ahead, padding, first_expert, invariant
    norm = residual, norm_weight, eps
    return kernels.norm_fused_moe(x, *norm, *block, *options, *parts, next_norm_weight)


@fake("topk_softmax")
def _(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@fake("experts_up")
def _(x: Tensor, w13: Tensor, ids: Tensor, gated: bool = True, *_: object) -> Tensor:
    return x.new_empty((*ids.shape, w13.shape[1] // 2 if gated else w13.shape[1]))


@fake("experts_down")
def _(activated: Tensor, w2: Tensor, *_: object) -> Tensor:
    return activated.new_empty((activated.shape[0], w2.shape[1]))


@fake("reduce_experts")
def _(outputs: Tensor, *_: object) -> Tensor:
    return outputs.new_empty((outputs.shape[0], outputs.shape[2]))


@fake("fused_moe")
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@fake("norm_fused_moe")
def _(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)
