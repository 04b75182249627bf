"""The MoE functions of `ix_unified_bridge`."""

import torch
from torch import Tensor

from corex_ops.compat._call import Call, check_experts, has_rank
from corex_ops.ops import moe, sorted_experts


def moe_gen_idx(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A stable sort of M ids: src_dst (M,), dst_src (M,), sizes (E,) and their inclusive sum."""
    with Call("moe_gen_idx", ids="expert_ids", experts="num_experts") as call:
        call.integers("expert_ids", expert_ids)
        src_dst, dst_src, sizes = sorted_experts.sort_routes(expert_ids.reshape(-1), num_experts)
        return src_dst, dst_src, sizes, sizes.cumsum(0, dtype=torch.int32)


def moe_expand_input(input: Tensor, gather_index: Tensor, combine_idx: Tensor, topk: int) -> Tensor:
    """The rows of input (T, H), one for each route and sorted by expert: (T · topk, H).

    `gather_index` is dst_src. `combine_idx`, src_dst, says the same, so only its size is checked.
    """
    with Call("moe_expand_input", ids="gather_index // topk") as call:
        call.floats("input", input, "T H")
        call.integers("gather_index", gather_index)
        call.integers("combine_idx", combine_idx)
        if topk < 1:
            raise call.error(f"topk is {topk}; expected at least 1")
        routes = call.flat("gather_index", gather_index, input.shape[0] * topk)
        call.flat("combine_idx", combine_idx, input.shape[0] * topk)
        return sorted_experts.gather_rows(input[:, None], routes // topk)[:, 0]


def moe_group_gemm(input: Tensor, weight: Tensor, tokens_per_experts: Tensor) -> Tensor:
    """input (M, in), sorted by expert, times weight (E, out, in). Further rows give zeros."""
    with Call("moe_group_gemm", x="input", sizes="tokens_per_experts"):
        return sorted_experts.grouped_linear(input, weight, tokens_per_experts)


def moe_combine_result(input: Tensor, weights: Tensor) -> Tensor:
    """The sums (T, H) by weights (T, K) of input, in token order as (T · K, H) or (T, K, H)."""
    with Call("moe_combine_result", outputs="input") as call:
        if not has_rank(input, 3):
            call.floats("weights", weights, "T K")
            call.sizes["T*K"] = weights.numel()
            call.floats("input", input, "T*K H")
            input = input.unflatten(0, weights.shape)
        return moe.reduce_experts(input, weights, "unrounded")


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
    with Call("fused_moe_forward", top_k="topk") as call:
        call.floats("hidden_states", hidden_states, "T H")
        call.floats("router_logits", router_logits, "T E")
        check_experts(call, w13, w2, hidden_states.dtype)
        if num_experts != w2.shape[0]:
            raise call.error(f"num_experts is {num_experts}; expected {w2.shape[0]}, as in w13")
        weights, ids = moe.topk_softmax(router_logits, topk, renormalize)
        activated = moe.experts_up(hidden_states, w13, ids)
        return moe.experts_down(activated, w2, ids, weights)
