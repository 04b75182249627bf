"""Sorting routes by expert, and summing their results."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import moe, sorted_experts

__all__ = ["moe_combine_result", "moe_compute_index"]


def moe_compute_index(expert_id: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A stable sort of M ids of any shape: src_dst (M,), dst_src (M,) and expert_sizes (E,)."""
    with Call("moe_compute_index", ids="expert_id", experts="num_experts") as call:
        call.integers("expert_id", expert_id)
        return sorted_experts.sort_routes(expert_id.reshape(-1), num_experts)


def moe_combine_result(gemm2: Tensor, reduce_weight: Tensor, N: int, topk: int) -> Tensor:
    """The weighted sums (N, H) of gemm2 (N · topk, H), which is in token order, rounded once."""
    with Call("moe_combine_result") as call:
        if N < 0 or topk < 0:
            raise call.error(f"N is {N} and topk is {topk}; expected neither to be negative")
        call.sizes["N*topk"] = N * topk
        call.floats("gemm2", gemm2, "N*topk H")
        call.floats("reduce_weight", reduce_weight)
        weights = call.flat("reduce_weight", reduce_weight, N * topk).view(N, topk)
        return moe.reduce_experts(gemm2.unflatten(0, (N, topk)), weights, "unrounded")
