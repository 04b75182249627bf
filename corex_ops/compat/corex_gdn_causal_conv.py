"""One step of the GDN convolution."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import gdn

__all__ = ["causal_conv_update"]


def causal_conv_update(state: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """silu of the rounded convolution of hidden (B, C, 1) with weight (C, W).

    state (B, C, W - 1), oldest first, shifts by one in place.
    """
    with Call("causal_conv_update") as call:
        call.floats("hidden", hidden, "B C 1")
        call.floats("weight", weight, "C W")
        call.sizes["W-1"] = call.sizes["W"] - 1
        call.floats("state", state, "B C W-1")
        return gdn.gdn_conv(hidden[:, :, 0], weight, state)[:, :, None]
