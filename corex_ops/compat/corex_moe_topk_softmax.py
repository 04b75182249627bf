"""Routing."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import moe

__all__ = ["moe_topk_softmax"]


def moe_topk_softmax(gating_output: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The fp32 weights and int32 ids (T, K) of the largest of a softmax over (T, E)."""
    with Call("moe_topk_softmax", logits="gating_output", top_k="topk"):
        return moe.topk_softmax(gating_output, topk, renormalize)
