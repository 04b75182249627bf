"""Moves KV blocks between the layers' caches, a staging buffer and a pool in host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corex_ops.compat._cache_layout import require_shape
from corex_ops.compat._call import Call
from corex_ops.ops.kv_cache import pack_blocks, scatter_blocks

__all__ = ["check_error", "cpu_gather", "cpu_scatter", "pack", "scatter"]


def _first_rows(name: str, blocks: Tensor, staging: Tensor, count: int) -> tuple[Tensor, Tensor]:
    require_shape(name, blocks, 1, "(ids,)")
    require_shape("staging", staging, 4, "(rows, L, 2, P)")
    if not 0 <= count <= min(len(blocks), len(staging)):
        raise ValueError(
            f"count is {count}; expected 0 to {min(len(blocks), len(staging))}, "
            f"since {name} holds {len(blocks)} ids and staging {len(staging)} rows"
        )
    return blocks[:count], staging[:count]


def _one_flag(error_flag: Tensor) -> Tensor:
    if error_flag.numel() != 1:
        raise ValueError(f"error_flag has shape {tuple(error_flag.shape)}; expected one element")
    return error_flag.view(1)


def pack(
    layers: Sequence[Tensor], source_blocks: Tensor, staging: Tensor, error_flag: Tensor, count: int
) -> None:
    """staging[r, l] = layers[l][:, source_blocks[r]] for r < count. A bad id sets the flag."""
    blocks, rows = _first_rows("source_blocks", source_blocks, staging, count)
    with Call("pack", blocks="source_blocks"):
        pack_blocks(list(layers), blocks, rows, _one_flag(error_flag))


def scatter(
    staging: Tensor,
    destination_blocks: Tensor,
    layers: Sequence[Tensor],
    error_flag: Tensor,
    count: int,
) -> None:
    """The reverse of `pack`."""
    blocks, rows = _first_rows("destination_blocks", destination_blocks, staging, count)
    with Call("scatter", blocks="destination_blocks"):
        scatter_blocks(rows, blocks, list(layers), _one_flag(error_flag))


def check_error(error_flag: Tensor) -> None:
    """Waits for the device, and raises if the flag is set. It stays set."""
    if _one_flag(error_flag).item():
        raise RuntimeError("error_flag is set: pack or scatter skipped a block id out of range")


def _pool_as_layers(pool: Tensor, name: str, blocks: Tensor, staging: Tensor) -> list[Tensor]:
    """L views (2, slots, P), once the pool is known to suit the staging buffer and every id."""
    for argument, tensor in (("pool", pool), (name, blocks), ("staging", staging)):
        if tensor.device.type != "cpu":
            raise ValueError(f"{argument} is on {tensor.device}; expected cpu")
    if pool.shape[1:] != staging.shape[1:] or pool.dtype != staging.dtype:
        raise ValueError(
            f"pool is {tuple(pool.shape)} of {pool.dtype}; expected rows of "
            f"{tuple(staging.shape[1:])} of {staging.dtype}, like staging"
        )
    outside = blocks[(blocks < 0) | (blocks >= len(pool))]
    if len(outside):
        raise ValueError(f"{name} holds {outside[0].item()}; expected 0 to {len(pool) - 1}")
    return [pool[:, layer].transpose(0, 1) for layer in range(pool.shape[1])]


def cpu_gather(pool: Tensor, source_blocks: Tensor, staging: Tensor, count: int) -> None:
    """staging[r] = pool[source_blocks[r]] for r < count. A bad id raises before any copy."""
    blocks, rows = _first_rows("source_blocks", source_blocks, staging, count)
    layers = _pool_as_layers(pool, "source_blocks", blocks, rows)
    with Call("cpu_gather", blocks="source_blocks"):
        pack_blocks(layers, blocks, rows, pool.new_zeros(1, dtype=torch.int32))


def cpu_scatter(staging: Tensor, pool: Tensor, destination_blocks: Tensor, count: int) -> None:
    """The reverse of `cpu_gather`."""
    blocks, rows = _first_rows("destination_blocks", destination_blocks, staging, count)
    layers = _pool_as_layers(pool, "destination_blocks", blocks, rows)
    with Call("cpu_scatter", blocks="destination_blocks"):
        scatter_blocks(rows, blocks, layers, pool.new_zeros(1, dtype=torch.int32))
