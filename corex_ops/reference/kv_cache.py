"""Copies into and out of a paged KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Stores key and value (T, Hkv, D) at `slots` (T,), each block id · block + offset.

    A negative slot marks padding. A slot named twice gets an unspecified mix of its tokens.
    """
    for cache, rows in ((key_cache, key), (value_cache, value)):
        _put_live_rows(cache.transpose(1, 2), slots, rows, slots >= 0)


def read_tokens(cache: Tensor, blocks: Tensor, positions: Tensor) -> Tensor:
    """The tokens at `positions` of the sequence that has `blocks`, as (T, Hkv, D)."""
    block_size = cache.shape[2]
    return cache[blocks.long()[positions // block_size], :, positions % block_size].flatten(2)


def gather_kv(
    key_cache: Tensor, value_cache: Tensor, blocks: Tensor, key: Tensor, value: Tensor
) -> None:
    """Fills key and value (T, Hkv, D) with the first T tokens of the sequence that has `blocks`."""
    positions = torch.arange(len(key), device=key.device)
    key.copy_(read_tokens(key_cache, blocks, positions))
    value.copy_(read_tokens(value_cache, blocks, positions))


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
        rows = layer[:, blocks.long().clamp(0, count - 1)].transpose(0, 1)
        staging[:, index] = torch.where(is_inside[:, None, None], rows, staging[:, index])


def scatter_blocks(
    staging: Tensor, blocks: Tensor, layers: Sequence[Tensor], error_flag: Tensor
) -> None:
    """The reverse of `pack_blocks`. A block named twice gets an unspecified mix of its rows."""
    is_inside = _flag_blocks_outside(blocks, layers[0].shape[1], error_flag)
    for index, layer in enumerate(layers):
        _put_live_rows(layer.transpose(0, 1)[None], blocks, staging[:, index], is_inside)
