"""How the pages of a block lie in host memory: end to end, without their padding."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

# The kernels move 16 bytes at a time within each half of a page, and otherwise only two.
_ALIGNMENT = 16


class Band(NamedTuple):
    """Layers of one cache group that a single op packs, and a single copy a block moves."""

    layers: list[Tensor]  # each (2, blocks, P)
    offset: int  # within a block in host memory, in bytes
    size: int  # of one block's pages, in bytes


def why_pages_do_not_fit(pages: Sequence[Tensor], block_bytes: int, lane_bytes: int) -> str | None:
    """Why one group's `pages`, each (blocks, bytes) in int8, cannot be staged, or None."""
    for layer in pages:
        size = layer.shape[1]
        if size > lane_bytes:
            return f"a page of {size} bytes exceeds the staging buffer of {lane_bytes}"
        if size % (2 * _ALIGNMENT) or layer.stride(0) % _ALIGNMENT or layer.data_ptr() % _ALIGNMENT:
            return f"the halves of a page of {size} bytes are not aligned to {_ALIGNMENT}"
    if (total := sum(layer.shape[1] for layer in pages)) > block_bytes:
        return f"a block's pages take {total} bytes, and host memory has {block_bytes} for it"
    return None


def as_halves(pages: Tensor) -> Tensor:
    """(..., bytes) as the ops take it: (..., 2, P) in a float type, whose bits they keep."""
    return pages.view(torch.bfloat16).unflatten(-1, (2, -1))


def bands_of(pages: Sequence[Tensor], lane_bytes: int) -> list[Band]:
    """Cuts a group where the size of a page changes, or a block would overflow a lane."""
    bands, offset = [], 0
    for size, alike in groupby(pages, key=lambda layer: layer.shape[1]):
        layers, most = [as_halves(layer).transpose(0, 1) for layer in alike], lane_bytes // size
        for first in range(0, len(layers), most):
            some = layers[first : first + most]
            bands.append(Band(some, offset, size * len(some)))
            offset += size * len(some)
    return bands
