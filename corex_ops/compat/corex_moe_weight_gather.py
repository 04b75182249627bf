"""Copies of the chosen experts' weights."""

from torch import Tensor

from corex_ops.compat._call import Call, check_experts
from corex_ops.ops import sorted_experts

__all__ = ["gather"]


def gather(w13: Tensor, w2: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Exact copies (K, 2I, H) and (K, H, I) of the experts (K,); zeros for a negative id."""
    with Call("gather", ids="expert_ids") as call:
        check_experts(call, w13, w2)
        call.integers("expert_ids", expert_ids, "K")
        return sorted_experts.gather_rows(w13, expert_ids), sorted_experts.gather_rows(
            w2, expert_ids
        )
