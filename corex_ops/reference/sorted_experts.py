"""Sorting routes by expert, and what runs on the sorted rows."""

import torch
from torch import Tensor

from corex_ops.formats import Weight
from corex_ops.reference.moe import routed_linear


def sort_routes(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts ids (M,): each route's position, each position's route, and the group sizes.

    The sort is stable, and the results are int32. An id outside [0, experts) is not counted, and
    unused entries hold -1.
    """
    counts = (ids >= 0) & (ids < experts)
    keys, routes = torch.where(counts, ids.long(), experts).sort(stable=True)
    firsts = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device))
    positions = torch.where(counts, routes.argsort(), -1)
    return positions.int(), torch.where(keys < experts, routes, -1).int(), firsts.diff().int()


def gather_rows(source: Tensor, ids: Tensor) -> Tensor:
    """Exact copies (M, R, C) of the entries ids (M,) of source (N, R, C); zeros for an id < 0."""
    return source[ids.long().clamp(min=0)].masked_fill_(ids[:, None, None] < 0, 0)


def grouped_linear(x: Tensor, weight: Weight, sizes: Tensor) -> Tensor:
    rows = torch.arange(x.shape[0], device=x.device)
    ids = torch.searchsorted(sizes.cumsum(0), rows, right=True)
    ids = torch.where(ids < weight.shape[0], ids, -1)
    return routed_linear(x[:, None], weight, ids[:, None])[:, 0]
