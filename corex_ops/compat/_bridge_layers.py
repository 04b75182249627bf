"""The activation, projection and norms of the bridges. Rows may have any leading dimensions."""

import math

from torch import Tensor

from corex_ops import _old_torch
from corex_ops.compat._call import Call
from corex_ops.ops import linear as projections
from corex_ops.ops import norm

# Beyond this the library's GEMM is faster than our kernel, which is made for decoding.
_FEW_ROWS = 16


def _rows(call: Call, name: str, tensor: Tensor) -> Tensor:
    call.floats(name, tensor)
    if tensor.dim() == 0:
        raise call.error(f"{name} has shape (); expected at least one dimension")
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _rows_like(call: Call, name: str, tensor: Tensor, model: Tensor) -> Tensor:
    """The rows of an argument that is changed in place. `_write_back` completes the change."""
    rows = _rows(call, name, tensor)
    if tensor.shape != model.shape:
        raise call.error(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(model.shape)}")
    if tensor.numel() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise call.error(f"{name} is changed in place; expected a tensor that is not expanded")
    return rows


def _write_back(tensor: Tensor, rows: Tensor) -> None:
    """Where no view has a tensor's rows, they are a copy."""
    if tensor.dim() > 2 and not tensor.is_contiguous():
        tensor.copy_(rows.view(tensor.shape))


def silu_and_mul(input: Tensor) -> Tensor:
    """silu of the first half of each row of input (..., 2D), times the second half."""
    with Call("silu_and_mul") as call:
        rows = _rows(call, "input", input)[:, None]
        width, is_odd = divmod(input.shape[-1], 2)
        if is_odd:
            raise call.error(f"input has rows of {input.shape[-1]}; expected an even number")
        out = projections.silu_gate(rows[..., width:], rows[..., :width])
        return out.view(*input.shape[:-1], width)


def silu_and_mul_into(input: Tensor, output: Tensor) -> None:
    """Writes silu of the first half of each row of input (..., 2D), times the second, to output."""
    result = silu_and_mul(input)
    _rows_like(Call("silu_and_mul"), "output", output, result)
    output.copy_(result)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input (..., H) times weight (N, H), plus bias (N,)."""
    with Call("linear") as call:
        rows = _rows(call, "input", input)
        call.sizes["H"] = rows.shape[1]
        call.floats("weight", weight, "N H", input.dtype)
        if bias is not None:
            call.floats("bias", bias, "N", input.dtype)
        if rows.shape[0] > _FEW_ROWS:
            return _old_torch.linear(input, weight, bias)
        return projections.linear(rows, [weight], bias).view(*input.shape[:-1], weight.shape[0])


def rms_norm(output: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    """Writes the norm of input (..., H), scaled by the plain weight, to output."""
    with Call("rms_norm") as call:
        rows = _rows(call, "input", input)
        out = _rows_like(call, "output", output, input)
        norm.rms_norm_into(out, rows, None, weight, eps)
        _write_back(output, out)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """Adds input (..., H) to residual, then writes the norm of that sum to input."""
    with Call("fused_add_rms_norm") as call:
        rows = _rows_like(call, "input", input, input)
        sums = _rows_like(call, "residual", residual, input)
        norm.rms_norm_into(rows, rows, sums, weight, eps)
        _write_back(input, rows)
        _write_back(residual, sums)
