"""Experts for many tokens: sort the routes by expert, then multiply each group once."""

import torch
from torch import Tensor

from corex_ops import reference
from corex_ops._library import fake, kernels
from corex_ops.formats import Weight, parts_of
from corex_ops.ops import op_like


def grouped_linear(x: Tensor, weight: Weight, sizes: Tensor) -> Tensor:
    """x (M, H), in groups of `sizes` (E,) rows, times weight (E, N, H). Further rows give zeros."""
    values, *parts = parts_of(weight)
    return kernels.grouped_linear(x, values, sizes, *parts)


def _sorted(ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    return tuple(ids.new_empty(size, dtype=torch.int32) for size in (ids.shape, ids.shape, experts))


fake("grouped_linear")(lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[1])))
sort_routes = op_like(reference.sort_routes, _sorted)
gather_rows = op_like(
    reference.gather_rows, lambda source, ids: source.new_empty((ids.shape[0], *source.shape[1:]))
)
