"""Experts for many tokens: sort the routes by expert, then multiply each group once."""

import torch
from torch import Tensor

from corex_ops._library import fake, kernels
from corex_ops.formats import Weight, parts_of


def sort_routes(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts ids (M,): each route's position, each position's route, and the group sizes.

    The sort is stable, and the results are int32. An id outside [0, experts) is not counted, and
    unused entries hold -1.
    """
    return kernels.sort_routes(ids, experts)


def gather_rows(source: Tensor, ids: Tensor) -> Tensor:
    """Exact copies (M, R, C) of the entries ids (M,) of source (N, R, C); zeros for an id < 0."""
    return kernels.gather_rows(source, ids)


def grouped_linear(x: Tensor, weight: Weight, sizes: Tensor) -> Tensor:
    """x (M, H), in groups of `sizes` (E,) rows, times weight (E, N, H). Further rows give zeros."""
    values, *parts = parts_of(weight)
    return kernels.grouped_linear(x, values, sizes, *parts)


@fake("sort_routes")
def _(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    positions = ids.new_empty(ids.shape, dtype=torch.int32)
    return positions, torch.empty_like(positions), positions.new_empty(experts)


@fake("gather_rows")
def _(source: Tensor, ids: Tensor) -> Tensor:
    return source.new_empty((ids.shape[0], *source.shape[1:]))


@fake("grouped_linear")
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))
