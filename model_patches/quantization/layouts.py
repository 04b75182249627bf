"""Turns a quantized matrix's tensors, however its checkpoint stores them, into one layout.

| Format | `weight`              | `weight_scale`                 | And                            |
|--------|-----------------------|--------------------------------|--------------------------------|
| fp8    | e4m3 (N, K)           | (⌈N/128⌉, ⌈K/128⌉), or (N, 1)  |                                |
| int4   | int32 (N, K/8)        | (N, K/group)                   | `weight_zero_point`, like it   |
| nvfp4  | uint8 (N, K/2)        | e4m3 (N, K/16)                 | `weight_scale_2` (N, 1)        |

Packed values have the first column lowest. Zero points are uint8, and absent if they are all 8.
"""

import torch
from torch import Tensor

from corex_ops.formats import nvfp4
from model_patches.quantization.formats import BLOCK, Scheme
from model_patches.quantization.stored import (
    DIVISOR,
    ROLES,
    SCALES,
    TENSOR_SCALE,
    VALUE_DTYPES,
    VALUES,
    ZEROS,
    CheckpointError,
    is_plain,
    require_sound,
    roles_of,
)

# With these, random codes give weights about as small as vLLM's unquantized dummy ones.
DUMMY_SCALES = {"fp8": 2.0**-17, "int4": 2.0**-13, "nvfp4": 2.0**-12}
ROW_SCALE_BYTES = 4
_WIDENED_AT_ONCE = 64 * BLOCK  # rows
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_NIBBLE = 0x11111111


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


def join_scales(blocks: Tensor, rows: Tensor, slices: int) -> Tensor:
    """NVFP4's scales as one matrix of bytes: in each slice of the columns, then the row's own."""
    own = rows.contiguous().view(torch.uint8)[:, None].expand(-1, slices, -1)
    return torch.cat([blocks.view(torch.uint8).unflatten(1, (slices, -1)), own], dim=2).flatten(1)


def part_scales(joined: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `join_scales`, for one slice."""
    blocks, rows = joined.tensor_split([-ROW_SCALE_BYTES], dim=-1)
    floats = rows.flatten().clone().view(torch.float32)
    return blocks.view(torch.float8_e4m3fn), floats.view(rows.shape[:-1])


def fp8_by_rows(weight: Tensor) -> dict[str, Tensor]:
    weight, dtype = weight.float(), VALUE_DTYPES["fp8"]
    largest = weight.abs().amax(-1, keepdim=True)
    scales = torch.where(largest == 0, 1, largest / torch.finfo(dtype).max)
    return {VALUES: (weight / scales).to(dtype), SCALES: scales}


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
) -> dict[str, Tensor]:
    """What the tensor gives of those in the table above, which may be nothing.

    Its shape has been checked. Those that need work go to `device` first, where it is quicker.
    """
    role = ROLES[leaf]
    if scheme.layout == "fp8_at_load":
        if not is_plain(leaf, tensor):
            raise CheckpointError(f"{name} is quantized, but the checkpoint's config has no format")
        rounded = fp8_by_rows(tensor.to(device))
        require_sound(name, SCALES, rounded[SCALES], scheme)
        return rounded
    if role == "g_idx":
        in_order = torch.arange(shape[1], device=tensor.device) // scheme.group
        if not torch.equal(tensor.long(), in_order) and (tensor != -1).any():
            raise CheckpointError(f"{name} reorders the columns, but the config has no act-order")
    if role == ZEROS and scheme.symmetric:
        zeros = tensor.float() if tensor.is_floating_point() else tensor
        if (zeros != zeros.flatten()[:1]).any():
            raise CheckpointError(f"{name} holds zero points, but the config says it is symmetric")
    if role == TENSOR_SCALE and scheme.format != "nvfp4":
        raise CheckpointError(f"{name} is a scale of NVFP4, but the config says {scheme.layout}")
    if role not in roles_of(scheme):
        return {}
    require_sound(name, role, tensor, scheme)
    if leaf == DIVISOR:
        tensor = tensor.float().reciprocal()
        if not tensor.isfinite().all():
            raise CheckpointError(f"{name} is zero, and the weights are divided by it")
    if role == TENSOR_SCALE or (role == SCALES and scheme.scales_rows):
        return {role: tensor.float().reshape(-1, 1).expand(shape[0], 1)}
    if role == SCALES and scheme.format == "fp8":
        return {role: tensor.float().reshape(len(tensor), -1)}
    if scheme.format != "int4" or (role != ZEROS and scheme.layout == "pack-quantized"):
        return {role: tensor}
    tensor = tensor.to(device)
    if role == ZEROS:
        # GPTQ's first version stores them less one, subtracted from whole words.
        offset = _ONE_IN_EACH_NIBBLE if scheme.layout == "gptq" else 0
        return {role: _along_outputs(tensor + offset, scheme, shape[0])}
    if role == VALUES and scheme.layout == "awq":
        return {role: words(_along_outputs(tensor, scheme, shape[0]))}
    return {role: tensor.T}


def dequantize(tensors: dict[str, Tensor], scheme: Scheme) -> Tensor:
    """The float32 matrix, from its tensors in the common layout."""
    values, scales = tensors[VALUES], tensors[SCALES].float()

    def spread(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(scheme.group, dim=1)[: len(values), : values.shape[1]]

    if scheme.scales_rows:
        return values.float() * scales
    if scheme.format == "fp8":
        return values.float() * spread(scales.repeat_interleave(BLOCK, dim=0))
    if scheme.format == "nvfp4":
        blocks = nvfp4.values_of(values, torch.float32).unflatten(1, (-1, scheme.group))
        return blocks.mul_(scales[..., None]).flatten(1).mul_(tensors[TENSOR_SCALE])
    values = nibbles(values).float()
    return (values - (8 if scheme.symmetric else spread(tensors[ZEROS]))) * spread(scales)


def widen(
    tensors: dict[str, Tensor], scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """`dequantize` in runs of rows: a whole vocabulary's floats would not fit beside the model."""
    wide = tensors[VALUES].new_empty(shape, dtype=dtype)
    blocks = {SCALES: BLOCK} if scheme.layout == "fp8" else {}
    runs = {role: t.split(_WIDENED_AT_ONCE // blocks.get(role, 1)) for role, t in tensors.items()}
    for index, rows in enumerate(wide.split(_WIDENED_AT_ONCE)):
        rows.copy_(dequantize({role: run[index] for role, run in runs.items()}, scheme))
    return wide
