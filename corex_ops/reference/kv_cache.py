"""Copies into and out of a paged KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _is_fp8(cache: Tensor) -> bool:
    return cache.element_size() == 1


def _bits(tensor: Tensor) -> Tensor:
    """torch indexes and selects FP8 only as bytes."""
    return tensor.view(torch.uint8) if _is_fp8(tensor) else tensor


def _put_live_rows(target: Tensor, places: Tensor, rows: Tensor, is_live: Tensor) -> None:
    """Stores each live row at its place in the first two dimensions of `target`, counted as one.

    The host never learns which are live. Each other row repeats the write of a live one, or if
    there is none, writes back what the first place holds.
    """
    if len(rows) == 0 or target.numel() == 0:
        return
    source = torch.where(
        is_live, torch.arange(len(rows), device=rows.device), is_live.int().argmax()
    )
    any_live = is_live.any()
    places = torch.where(any_live, places[source].long(), 0)
    values = rows[source].to(target.dtype).reshape(len(rows), *target.shape[2:])
    width = target.shape[1]
    target[places // width, places % width] = torch.where(any_live, values, target[0, 0])


def write_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """Stores key and value (T, Hkv, D) at `slots` (T,), each block id · block + offset.

    A negative slot marks padding. A slot named twice gets an unspecified mix of its tokens.

    An FP8 cache holds each number over its scale, and saturates. A scale is positive and fp32: one
    for all heads, or (Hkv,).
    """
    for cache, rows, scale in ((key_cache, key, key_scale), (value_cache, value, value_scale)):
        if _is_fp8(cache):
            most = torch.finfo(cache.dtype).max
            rows = rows.float() if scale is None else rows.float() * (1 / scale).reshape(-1, 1)
            rows = rows.clamp(-most, most).to(cache.dtype)
        _put_live_rows(_bits(cache).transpose(1, 2), slots, _bits(rows), slots >= 0)


def read_tokens(cache: Tensor, blocks: Tensor, positions: Tensor, scale: Tensor | None) -> Tensor:
    """The tokens at `positions` of the sequence that has `blocks`, as (T, Hkv, D)."""
    block_size = cache.shape[2]
    tokens = _bits(cache)[blocks.long()[positions // block_size], :, positions % block_size]
    if not _is_fp8(cache):
        return tokens.flatten(2)
    numbers = tokens.flatten(2).view(cache.dtype).float()
    return numbers if scale is None else numbers * scale.reshape(-1, 1)


def gather_kv(
    key_cache: Tensor,
    value_cache: Tensor,
    blocks: Tensor,
    key: Tensor,
    value: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """Fills key and value (T, Hkv, D) with the first T tokens of the sequence that has `blocks`."""
    positions = torch.arange(len(key), device=key.device)
    key.copy_(read_tokens(key_cache, blocks, positions, key_scale))
    value.copy_(read_tokens(value_cache, blocks, positions, value_scale))


def _flag_blocks_outside(blocks: Tensor, count: int, error_flag: Tensor) -> Tensor:
    is_inside = (blocks >= 0) & (blocks < count)
    error_flag.masked_fill_(~is_inside.all(), 1)
    return is_inside


def pack_blocks(
    layers: Sequence[Tensor], blocks: Tensor, staging: Tensor, error_flag: Tensor
) -> None:
    """staging[r, l] = layers[l][:, blocks[r]], for L layers (2, N, P) and staging (R, L, 2, P).

    An id outside [0, N) skips its row and sets error_flag, (1,) int32, to 1.
    """
    count = layers[0].shape[1]
    is_inside = _flag_blocks_outside(blocks, count, error_flag)
    for index, layer in enumerate(layers if count else ()):
        rows = _bits(layer)[:, blocks.long().clamp(0, count - 1)].transpose(0, 1)
        staged = _bits(staging)[:, index]
        staged.copy_(torch.where(is_inside[:, None, None], rows, staged))


def scatter_blocks(
    staging: Tensor, blocks: Tensor, layers: Sequence[Tensor], error_flag: Tensor
) -> None:
    """The reverse of `pack_blocks`. A block named twice gets an unspecified mix of its rows."""
    is_inside = _flag_blocks_outside(blocks, layers[0].shape[1], error_flag)
    for index, layer in enumerate(layers):
        pages = _bits(layer).transpose(0, 1)[None]
        _put_live_rows(pages, blocks, _bits(staging)[:, index], is_inside)
