"""The q/k norm in two halves, between which the caller computes the reciprocal RMS."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import norm

__all__ = ["apply_inverse", "prepare"]


def prepare(input: Tensor) -> tuple[Tensor, Tensor]:
    """input (R, D) in fp32, and its squares."""
    with Call("prepare", x="input"):
        return norm.widen_and_square(input)


def apply_inverse(input: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """input (R, D) · inverse · (1 + weight), in weight's dtype. There are R inverses."""
    with Call("apply_inverse") as call:
        call.floats("input", input, "R D")
        call.floats("weight", weight, "D")
        call.floats("inverse", inverse)
        inverse = call.flat("inverse", inverse, input.shape[0])
        return norm.apply_inverse_rms(input, inverse, weight, weight_offset=1.0)
