"""Sums of the rounded products of expert_output (K, H) and weights (K,), exact to the bit.

The result is (1, H). With a leading token dimension on both arguments, it is (T, H).
"""

from torch import Tensor

from corex_ops.compat._call import Call, has_rank
from corex_ops.ops import moe

__all__ = ["serial_float", "serial_half", "tree_float"]


def _reduce(order: str, expert_output: Tensor, weights: Tensor) -> Tensor:
    with Call(order, outputs="expert_output") as call:
        if has_rank(expert_output, 3):
            return moe.reduce_experts(expert_output, weights, order)
        call.floats("expert_output", expert_output, "K H")
        call.floats("weights", weights, "K")
        return moe.reduce_experts(expert_output[None], weights[None], order)


def serial_float(expert_output: Tensor, weights: Tensor) -> Tensor:
    """Left to right in fp32."""
    return _reduce("serial_float", expert_output, weights)


def tree_float(expert_output: Tensor, weights: Tensor) -> Tensor:
    """Neighbours pairwise in fp32, level by level, carrying an odd last term up."""
    return _reduce("tree_float", expert_output, weights)


def serial_half(expert_output: Tensor, weights: Tensor) -> Tensor:
    """Left to right, rounding after each addition."""
    return _reduce("serial_half", expert_output, weights)
