"""Experts that read their weights where they lie. A negative id skips its route."""

from torch import Tensor

from corex_ops.compat._call import Call, has_rank
from corex_ops.ops import moe

__all__ = ["w2_reduce", "w13"]


def w13(input: Tensor, w13: Tensor, expert_ids: Tensor) -> Tensor:
    """input (1, H) through the experts (K,), before the activation: (K, 2I).

    With input (T, H) and ids (T, K), the result is (T, K, 2I).
    """
    with Call("w13", x="input", ids="expert_ids") as call:
        if not has_rank(expert_ids, 1):
            return moe.experts_up(input, w13, expert_ids, gated=False)
        call.floats("input", input, "1 H")
        return moe.experts_up(input, w13, expert_ids[None], gated=False)[0]


def w2_reduce(activated: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """The `serial_float` sum (1, H) of the down projections of activated (K, I).

    With activated (T, K, I), and ids and weights (T, K), the result is (T, H).
    """
    with Call("w2_reduce", ids="expert_ids") as call:
        if has_rank(activated, 3):
            return moe.experts_down(activated, w2, expert_ids, weights)
        call.floats("activated", activated, "K I")
        call.integers("expert_ids", expert_ids, "K")
        call.floats("weights", weights, "K")
        return moe.experts_down(activated[None], w2, expert_ids[None], weights[None])
