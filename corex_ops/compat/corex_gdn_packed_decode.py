"""One step of the gated delta rule."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import gdn

__all__ = ["packed_decode"]


def packed_decode(
    state: Tensor,
    mixed_qkv: Tensor,
    beta_input: Tensor,
    decay_input: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
) -> Tensor:
    """fp32 (B, Hv, Dv) for mixed_qkv (B, C). state (B, Hv, Dk, Dv) advances in place."""
    with Call("packed_decode", qkv="mixed_qkv", b="beta_input", a="decay_input") as call:
        call.floats("mixed_qkv", mixed_qkv, "B C")
        call.floats("state", state, "B Hv Dk Dv")
        return gdn.gdn_delta_rule(mixed_qkv, beta_input, decay_input, a_log, dt_bias, state.mT)
