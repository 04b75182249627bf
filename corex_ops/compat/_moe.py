"""Routing and experts. A negative id skips its route."""

import torch
from torch import Tensor

from corex_ops.compat._adapter import UNIFIED, Shapes, adapter, flat, has_rank
from corex_ops.ops import moe, sorted_experts


@adapter("corex_moe_topk_softmax", UNIFIED, logits="gating_output", top_k="topk")
def moe_topk_softmax(gating_output: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The fp32 weights and int32 ids (T, K) of the largest of a softmax over (T, E)."""
    return moe.topk_softmax(gating_output, topk, renormalize)


@adapter("corex_moe_direct_routed", x="input", ids="expert_ids")
def w13(input: Tensor, w13: Tensor, expert_ids: Tensor) -> Tensor:
    """input (1, H) through the experts (K,), before the activation: (K, 2I).

    With input (T, H) and ids (T, K), the result is (T, K, 2I).
    """
    if not has_rank(expert_ids, 1):
        return moe.experts_up(input, w13, expert_ids, gated=False)
    Shapes().check("input", input, "1 H")
    return moe.experts_up(input, w13, expert_ids[None], gated=False)[0]


@adapter("corex_moe_direct_routed", ids="expert_ids")
def w2_reduce(activated: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """The `serial_float` sum (1, H) of the down projections of activated (K, I).

    With activated (T, K, I), and ids and weights (T, K), the result is (T, H).
    """
    if not has_rank(activated, 3):
        shapes = Shapes()
        activated = shapes.check("activated", activated, "K I")[None]
        expert_ids = shapes.check("expert_ids", expert_ids, "K")[None]
        weights = shapes.check("weights", weights, "K")[None]
    return moe.experts_down(activated, w2, expert_ids, weights)


@adapter("corex_moe_weight_gather", source="w13 or w2", ids="expert_ids")
def gather(w13: Tensor, w2: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Exact copies (K, 2I, H) and (K, H, I) of the experts (K,); zeros for a negative id."""
    shapes = Shapes()
    shapes["2I"] = 2 * shapes.check("w2", w2, "E H I").shape[2]
    shapes.check("w13", w13, "E 2I H")
    return sorted_experts.gather_rows(w13, expert_ids), sorted_experts.gather_rows(w2, expert_ids)


def _export_reduction(order: str) -> None:
    @adapter("corex_moe_exact_reduce", name=order, outputs="expert_output")
    def reduce(expert_output: Tensor, weights: Tensor) -> Tensor:
        """The sum (1, H) of the rounded products of expert_output (K, H) and weights (K,).

        With a leading token dimension on both, it is (T, H). `reduce_experts` has the orders.
        """
        if not has_rank(expert_output, 3):
            shapes = Shapes()
            expert_output = shapes.check("expert_output", expert_output, "K H")[None]
            weights = shapes.check("weights", weights, "K")[None]
        return moe.reduce_experts(expert_output, weights, order)


for _order in "serial_float", "tree_float", "serial_half":
    _export_reduction(_order)


@adapter("corex_moe_index_combine", ids="expert_id", experts="num_experts")
def moe_compute_index(expert_id: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A stable sort of M ids of any shape: src_dst (M,), dst_src (M,) and expert_sizes (E,)."""
    return sorted_experts.sort_routes(flat("expert_id", expert_id), num_experts)


@adapter("corex_moe_index_combine", outputs="gemm2", weights="reduce_weight")
def moe_combine_result(gemm2: Tensor, reduce_weight: Tensor, N: int, topk: int) -> Tensor:
    """The weighted sums (N, H) of gemm2 (N · topk, H), which is in token order, rounded once."""
    if N < 0 or topk < 0:
        raise ValueError(f"N is {N} and topk is {topk}; expected neither to be negative")
    Shapes({"N*topk": N * topk}).check("gemm2", gemm2, "N*topk H")
    weights = flat("reduce_weight", reduce_weight, N * topk).view(N, topk)
    return moe.reduce_experts(gemm2.unflatten(0, (N, topk)), weights, "unrounded")


@adapter(UNIFIED, ids="expert_ids", experts="num_experts")
def moe_gen_idx(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A stable sort of M ids: src_dst (M,), dst_src (M,), sizes (E,) and their inclusive sum."""
    src_dst, dst_src, sizes = sorted_experts.sort_routes(
        flat("expert_ids", expert_ids), num_experts
    )
    return src_dst, dst_src, sizes, sizes.cumsum(0, dtype=torch.int32)


@adapter(UNIFIED, source="input", ids="gather_index // topk")
def moe_expand_input(input: Tensor, gather_index: Tensor, combine_idx: Tensor, topk: int) -> Tensor:
    """The rows of input (T, H), one for each route and sorted by expert: (T · topk, H).

    `gather_index` is dst_src. `combine_idx`, src_dst, says the same, so only its size is checked.
    """
    if topk < 1:
        raise ValueError(f"topk is {topk}; expected at least 1")
    count = Shapes().check("input", input, "T H").shape[0] * topk
    routes, _ = flat("gather_index", gather_index, count), flat("combine_idx", combine_idx, count)
    return sorted_experts.gather_rows(input[:, None], routes // topk)[:, 0]


@adapter(UNIFIED, x="input", sizes="tokens_per_experts")
def moe_group_gemm(input: Tensor, weight: Tensor, tokens_per_experts: Tensor) -> Tensor:
    """input (M, in), sorted by expert, times weight (E, out, in). Further rows give zeros."""
    return sorted_experts.grouped_linear(input, weight, tokens_per_experts)


@adapter(UNIFIED, name="moe_combine_result", outputs="input")
def combine_by_weights(input: Tensor, weights: Tensor) -> Tensor:
    """The sums (T, H) by weights (T, K) of input, in token order as (T · K, H) or (T, K, H)."""
    if not has_rank(input, 3):
        shapes = Shapes({"T*K": Shapes().check("weights", weights, "T K").numel()})
        input = shapes.check("input", input, "T*K H").unflatten(0, weights.shape)
    return moe.reduce_experts(input, weights, "unrounded")


@adapter(UNIFIED, x="hidden_states", logits="router_logits", ids="router_logits", top_k="topk")
def fused_moe_forward(
    hidden_states: Tensor,
    router_logits: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk: int,
    num_experts: int,
    renormalize: bool,
) -> Tensor:
    """Routes hidden_states (T, H) by router_logits (T, E), and sums the experts' outputs."""
    shapes = Shapes()
    shapes.check("hidden_states", hidden_states, "T H")
    shapes.check("router_logits", router_logits, "T E")
    shapes.check("w13", w13, "E 2I H")
    if num_experts != shapes.check("w2", w2, "E H I").shape[0]:
        raise ValueError(f"num_experts is {num_experts}; expected {w2.shape[0]}, as in w13")
    weights, ids = moe.topk_softmax(router_logits, topk, renormalize)
    return moe.experts_down(moe.experts_up(hidden_states, w13, ids), w2, ids, weights)
