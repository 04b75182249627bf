"""The activation, projection and norms of the bridges. Rows may have any leading dimensions."""

import math

from torch import Tensor

from corex_ops import _old_torch
from corex_ops.compat._adapter import FULL, UNIFIED, Shapes, adapter, require_like
from corex_ops.ops import linear as projections
from corex_ops.ops import norm

# Beyond this the library's GEMM is faster than our kernel, which is made for decoding.
_FEW_ROWS = 16


def _rows(name: str, tensor: Tensor) -> Tensor:
    if Shapes().check(name, tensor).dim() == 0:
        raise ValueError(f"{name} has shape (); expected at least one dimension")
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _rows_like(name: str, tensor: Tensor, model: Tensor) -> Tensor:
    """The rows of an argument that is changed in place. `_write_back` completes the change."""
    rows = _rows(name, tensor)
    if tensor.shape != model.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(model.shape)}")
    if tensor.numel() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} is changed in place; expected a tensor that is not expanded")
    return rows


def _write_back(tensor: Tensor, rows: Tensor) -> None:
    """Where no view has a tensor's rows, they are a copy."""
    if tensor.dim() > 2 and not tensor.is_contiguous():
        tensor.copy_(rows.view(tensor.shape))


@adapter(UNIFIED, x="input")
def silu_and_mul(input: Tensor) -> Tensor:
    """silu of the first half of each row of input (..., 2D), times the second half."""
    rows = _rows("input", input)[:, None]
    width, is_odd = divmod(input.shape[-1], 2)
    if is_odd:
        raise ValueError(f"input has rows of {input.shape[-1]}; expected an even number")
    out = projections.silu_gate(rows[..., width:], rows[..., :width])
    return out.view(*input.shape[:-1], width)


@adapter(FULL, name="silu_and_mul")
def silu_and_mul_into(input: Tensor, output: Tensor) -> None:
    """Writes silu of the first half of each row of input (..., 2D), times the second, to output."""
    result = silu_and_mul(input)
    require_like("output", _rows_like("output", output, result), input, any_float=True)
    output.copy_(result)


@adapter(UNIFIED, x="input")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input (..., H) times weight (N, H), plus bias (N,)."""
    rows = _rows("input", input)
    shapes = Shapes(H=rows.shape[1])
    require_like("weight", shapes.check("weight", weight, "N H"), input)
    if bias is not None:
        require_like("bias", shapes.check("bias", bias, "N"), input)
    if rows.shape[0] > _FEW_ROWS:
        return _old_torch.linear(input, weight, bias)
    return projections.linear(rows, [weight], bias).view(*input.shape[:-1], weight.shape[0])


@adapter(UNIFIED, FULL, x="input", out="output")
def rms_norm(output: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    """Writes the norm of input (..., H), scaled by the plain weight, to output."""
    rows, out = _rows("input", input), _rows_like("output", output, input)
    norm.rms_norm_into(out, rows, None, weight, eps)
    _write_back(output, out)


@adapter(UNIFIED, FULL, x="input", out="input")
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """Adds input (..., H) to residual, then writes the norm of that sum to input."""
    rows, sums = _rows_like("input", input, input), _rows_like("residual", residual, input)
    norm.rms_norm_into(rows, rows, sums, weight, eps)
    _write_back(input, rows)
    _write_back(residual, sums)
