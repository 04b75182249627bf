"""Moves KV blocks between the layers' caches, a staging buffer and a pool in host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corex_ops.compat._adapter import Shapes, adapter, flat
from corex_ops.ops import kv_cache

_MODULE = "corex_block_major_kv_transfer"


def _first_rows(name: str, blocks: Tensor, staging: Tensor, count: int) -> tuple[Tensor, Tensor]:
    Shapes().check(name, blocks, "ids")
    Shapes().check("staging", staging, "rows L 2 P")
    if not 0 <= count <= min(len(blocks), len(staging)):
        raise ValueError(
            f"count is {count}; expected 0 to {min(len(blocks), len(staging))}, "
            f"since {name} holds {len(blocks)} ids and staging {len(staging)} rows"
        )
    return blocks[:count], staging[:count]


@adapter(_MODULE, blocks="source_blocks")
def pack(
    layers: Sequence[Tensor], source_blocks: Tensor, staging: Tensor, error_flag: Tensor, count: int
) -> None:
    """staging[r, l] = layers[l][:, source_blocks[r]] for r < count. A bad id sets the flag."""
    blocks, rows = _first_rows("source_blocks", source_blocks, staging, count)
    kv_cache.pack_blocks(list(layers), blocks, rows, flat("error_flag", error_flag, 1))


@adapter(_MODULE, blocks="destination_blocks")
def scatter(
    staging: Tensor,
    destination_blocks: Tensor,
    layers: Sequence[Tensor],
    error_flag: Tensor,
    count: int,
) -> None:
    """The reverse of `pack`."""
    blocks, rows = _first_rows("destination_blocks", destination_blocks, staging, count)
    kv_cache.scatter_blocks(rows, blocks, list(layers), flat("error_flag", error_flag, 1))


@adapter(_MODULE)
def check_error(error_flag: Tensor) -> None:
    """Waits for the device, and raises if the flag is set. It stays set."""
    if flat("error_flag", error_flag, 1).item():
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


@adapter(_MODULE, blocks="source_blocks")
def cpu_gather(pool: Tensor, source_blocks: Tensor, staging: Tensor, count: int) -> None:
    """staging[r] = pool[source_blocks[r]] for r < count. A bad id raises before any copy."""
    blocks, rows = _first_rows("source_blocks", source_blocks, staging, count)
    layers = _pool_as_layers(pool, "source_blocks", blocks, rows)
    kv_cache.pack_blocks(layers, blocks, rows, pool.new_zeros(1, dtype=torch.int32))


@adapter(_MODULE, blocks="destination_blocks")
def cpu_scatter(staging: Tensor, pool: Tensor, destination_blocks: Tensor, count: int) -> None:
    """The reverse of `cpu_gather`."""
    blocks, rows = _first_rows("destination_blocks", destination_blocks, staging, count)
    layers = _pool_as_layers(pool, "destination_blocks", blocks, rows)
    kv_cache.scatter_blocks(rows, blocks, layers, pool.new_zeros(1, dtype=torch.int32))
