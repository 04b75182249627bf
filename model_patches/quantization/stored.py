"""The tensors that a checkpoint stores for a quantized matrix: their names, shapes and values."""

import torch
from torch import Tensor

from model_patches.quantization.formats import BLOCK, Scheme

VALUES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"
TENSOR_SCALE, UNUSED = "weight_scale_2", "unused"
DIVISOR = "weight_global_scale"  # the tensor scale's inverse
# What checkpoints call a tensor of each role.
LEAVES = {
    VALUES: (VALUES, "qweight", "weight_packed"),
    SCALES: (SCALES, "weight_scale_inv", "scales"),
    ZEROS: ("qzeros", ZEROS),
    TENSOR_SCALE: (TENSOR_SCALE, DIVISOR),
    "g_idx": ("g_idx", "weight_g_idx"),
    # Our activations stay wide, or get scales of their own.
    UNUSED: (
        *("weight_shape", "input_scale", "input_global_scale", "input_zero_point"),
        *("activation_scale", "weight_activation_scale"),
    ),
}
ROLES = {leaf: role for role, leaves in LEAVES.items() for leaf in leaves}
VALUE_DTYPES = {"fp8": torch.float8_e4m3fn, "int4": torch.int32, "nvfp4": torch.uint8}


class CheckpointError(ValueError):
    """A tensor does not fit the checkpoint's own config."""


def is_plain(leaf: str, tensor: Tensor) -> bool:
    return leaf == VALUES and tensor.is_floating_point() and tensor.element_size() > 1


def roles_of(scheme: Scheme) -> tuple[str, ...]:
    if scheme.format == "nvfp4":
        return VALUES, SCALES, TENSOR_SCALE
    return (VALUES, SCALES) if scheme.symmetric else (VALUES, SCALES, ZEROS)


def _stored_shapes(role: str, scheme: Scheme, rows: int, columns: int) -> list[tuple[int, ...]]:
    """The usual one first."""
    groups, packed_rows = -(-columns // scheme.group), -(-rows // 8)
    one: list[tuple[int, ...]] = [(), (1,), (1, 1)]
    if role == TENSOR_SCALE:
        return one
    if scheme.format == "nvfp4":
        return [(rows, columns // 2 if role == VALUES else groups)]
    if scheme.format == "fp8":
        if role == VALUES:
            return [(rows, columns)]
        if scheme.scales_rows:  # `quant_method: fp8` has no word for rows.
            return [*(one if scheme.layout == "fp8_tensor" else ()), (rows, 1), (rows,)]
        blocks = -(-rows // BLOCK)
        return [(blocks, groups), (blocks, 1, groups, 1)]  # The second is ModelOpt's.
    if scheme.layout == "pack-quantized":
        shapes = (rows, columns // 8), (rows, groups), (packed_rows, groups)
    else:
        values = (columns, packed_rows) if scheme.layout == "awq" else (columns // 8, rows)
        shapes = values, (groups, rows), (groups, packed_rows)
    return [shapes[(VALUES, SCALES, ZEROS).index(role)]]


def require_shape(
    name: str, role: str, found: tuple[int, ...], scheme: Scheme, shape: tuple[int, ...]
) -> None:
    """`shape` is that of the matrix, or of a stack of them."""
    *stack, rows, columns = shape
    if found not in (stored := [(*stack, *s) for s in _stored_shapes(role, scheme, rows, columns)]):
        unit = f" in {'blocks' if scheme.layout == 'fp8' else 'groups'} of {scheme.group}"
        raise CheckpointError(
            f"{name} has shape {found}; expected {stored[0]}, for {scheme.layout} with "
            f"{rows} outputs and {columns} inputs{'' if scheme.scales_rows else unit}"
        )


def require_sound(name: str, role: str, tensor: Tensor, scheme: Scheme) -> None:
    wanted = None if role in (SCALES, TENSOR_SCALE) else VALUE_DTYPES[scheme.format]
    if role == SCALES and scheme.format == "nvfp4":
        wanted = torch.float8_e4m3fn
    if tensor.dtype != wanted if wanted else not tensor.is_floating_point():
        raise CheckpointError(
            f"{name} is {tensor.dtype}; expected {wanted or 'floats'}, for {scheme.layout}"
        )
    if not wanted and not tensor.float().isfinite().all():
        raise CheckpointError(f"{name} holds NaN or infinity")
    if wanted == torch.float8_e4m3fn:
        # The tuned kernels would read the two codes for NaN as ±480.
        highest = int(tensor.view(torch.uint8).max())
        if highest == 0xFF or tensor.view(torch.int8).max() == 0x7F:
            raise CheckpointError(f"{name} holds NaN")
        if role == SCALES and highest > 0x7F:
            raise CheckpointError(f"{name} holds a negative scale, which NVFP4 does not have")
