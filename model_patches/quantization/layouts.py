"""Checks a quantized matrix's tensors, and turns every format's into one layout.

| Tensor              | FP8                | 4-bit                                         |
|---------------------|--------------------|-----------------------------------------------|
| `weight`            | e4m3 (N, K)        | int32 (N, K/8), the first column lowest       |
| `weight_scale`      | (⌈N/128⌉, ⌈K/128⌉) | (N, K/group)                                  |
| `weight_zero_point` | none               | uint8 (N, K/group), or none if they are all 8 |
"""

import torch
from torch import Tensor

from model_patches.quantization.formats import BLOCK, Scheme

VALUES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"
# What checkpoints call a tensor of each role.
LEAVES = {
    VALUES: (VALUES, "qweight", "weight_packed"),
    SCALES: (SCALES, "weight_scale_inv", "scales"),
    ZEROS: ("qzeros", ZEROS),
    "g_idx": ("g_idx", "weight_g_idx"),
    "shape": ("weight_shape",),
}
ROLES = {leaf: role for role, leaves in LEAVES.items() for leaf in leaves}
# With these, random codes give weights about as small as vLLM's unquantized dummy ones.
DUMMY_SCALES = {"fp8": 2.0**-17, "int4": 2.0**-13}
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_NIBBLE = 0x11111111


class CheckpointError(ValueError):
    """A tensor does not fit the checkpoint's own config."""


def is_plain(leaf: str, tensor: Tensor) -> bool:
    return leaf == VALUES and tensor.is_floating_point() and tensor.element_size() > 1


def roles_of(scheme: Scheme) -> tuple[str, ...]:
    return (VALUES, SCALES) if scheme.symmetric else (VALUES, SCALES, ZEROS)


def nibbles(words: Tensor) -> Tensor:
    """uint8 (..., 8n) from int32 (..., n), the lowest bits first."""
    pairs = words.reshape(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).view(*words.shape[:-1], -1)


def words(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    return pairs.reshape(-1).view(torch.int32).view(*codes.shape[:-1], -1)


def pair_rows(codes: Tensor) -> Tensor:
    """uint8 (n, k) from 4-bit codes (2n, k), which ranks can still split both ways."""
    return codes[0::2] | codes[1::2] << 4


def unpair_rows(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-2).flatten(-3, -2)


def _stored_shape(role: str, scheme: Scheme, rows: int, columns: int) -> tuple[int, int]:
    groups, packed_rows = -(-columns // scheme.group), -(-rows // 8)
    if scheme.layout == "fp8":
        return (rows, columns) if role == VALUES else (-(-rows // BLOCK), groups)
    if scheme.layout == "pack-quantized":
        shapes = (rows, columns // 8), (rows, groups), (packed_rows, groups)
    else:
        values = (columns, packed_rows) if scheme.layout == "awq" else (columns // 8, rows)
        shapes = values, (groups, rows), (groups, packed_rows)
    return shapes[(VALUES, SCALES, ZEROS).index(role)]


def require_shape(
    name: str, role: str, found: tuple[int, ...], scheme: Scheme, shape: tuple[int, ...]
) -> None:
    """`shape` is that of the matrix, or of a stack of them."""
    *stack, rows, columns = shape
    if found != (stored := (*stack, *_stored_shape(role, scheme, rows, columns))):
        unit = f"blocks of {BLOCK}" if scheme.layout == "fp8" else f"groups of {scheme.group}"
        raise CheckpointError(
            f"{name} has shape {found}; expected {stored}, for {scheme.layout} with "
            f"{rows} outputs and {columns} inputs in {unit}"
        )


def _along_outputs(packed: Tensor, scheme: Scheme, rows: int) -> Tensor:
    """uint8 (rows, n) from words that each hold eight outputs."""
    codes = nibbles(packed.T if scheme.layout == "pack-quantized" else packed)
    if scheme.layout == "awq":
        codes = codes.unflatten(1, (-1, 8))[..., _AWQ_NIBBLE_OF_COLUMN].flatten(1)
    return codes[:, :rows].T


def to_common_layout(
    name: str,
    leaf: str,
    tensor: Tensor,
    scheme: Scheme,
    shape: tuple[int, int],
    device: torch.device,
) -> tuple[str, Tensor] | None:
    """The tensor's name and value in the table above, or None if it says nothing new.

    Its shape has been checked. Those that need work go to `device` first, where it is quicker.
    """
    role = ROLES[leaf]
    if role == "g_idx":
        in_order = torch.arange(shape[1], device=tensor.device) // scheme.group
        if not torch.equal(tensor.long(), in_order) and (tensor != -1).any():
            raise CheckpointError(f"{name} reorders the columns, but the config has no act-order")
    if role == ZEROS and scheme.symmetric and (tensor != tensor.flatten()[:1]).any():
        raise CheckpointError(f"{name} holds zero points, but the config says it is symmetric")
    if role not in roles_of(scheme):
        return None
    wanted = torch.float8_e4m3fn if scheme.layout == "fp8" else torch.int32
    if not tensor.is_floating_point() if role == SCALES else tensor.dtype != wanted:
        expected = "floats" if role == SCALES else wanted
        raise CheckpointError(f"{name} is {tensor.dtype}; expected {expected}, for {scheme.layout}")
    if role == SCALES and not tensor.float().isfinite().all():
        raise CheckpointError(f"{name} holds NaN or infinity")
    if scheme.layout == "fp8":
        if role == SCALES:
            return role, tensor.float()
        # The tuned kernels would read the two codes for NaN as ±480.
        if tensor.view(torch.int8).max() == 0x7F or tensor.view(torch.uint8).max() == 0xFF:
            raise CheckpointError(f"{name} holds NaN")
    if role != ZEROS and scheme.layout in ("fp8", "pack-quantized"):
        return role, tensor
    tensor = tensor.to(device)
    if role == ZEROS:
        # GPTQ's first version stores them less one, subtracted from whole words.
        offset = _ONE_IN_EACH_NIBBLE if scheme.layout == "gptq" else 0
        return role, _along_outputs(tensor + offset, scheme, shape[0])
    if role == VALUES and scheme.layout == "awq":
        return role, words(_along_outputs(tensor, scheme, shape[0]))
    return role, tensor.T


def dequantize(tensors: dict[str, Tensor], scheme: Scheme) -> Tensor:
    """The float32 matrix, from its tensors in the common layout."""
    scales = tensors[SCALES].float()
    if scheme.layout == "fp8":
        values, scales = tensors[VALUES].float(), scales.repeat_interleave(BLOCK, dim=0)
    else:
        values = nibbles(tensors[VALUES]).float()

    def spread(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(scheme.group, dim=1)[: len(values), : values.shape[1]]

    if scheme.layout != "fp8":
        values -= 8 if scheme.symmetric else spread(tensors[ZEROS])
    return values * spread(scales)
