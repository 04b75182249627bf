"""The second half of the GDN gated norm."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import norm

__all__ = ["apply_inverse"]


def apply_inverse(input: Tensor, gate: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """weight · input · inverse · silu(gate), in gate's dtype. input, gate: (R, D). R inverses."""
    with Call("apply_inverse") as call:
        call.floats("input", input, "R D")
        call.floats("gate", gate, "R D")
        call.floats("weight", weight, "D")
        call.floats("inverse", inverse)
        inverse = call.flat("inverse", inverse, input.shape[0])
        return norm.apply_inverse_rms(input, inverse, weight, gate=gate)
