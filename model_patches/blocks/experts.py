"""The ways to run the routed experts.

Each takes x (T, H), w13 (E, 2I, H), w2 (E, H, I) and ids (T, K), and gives each route's output
(T, K, H) before its weight, so that the reduction stays a step of its own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import corex_ops
from corex_ops.formats import Weight, dequantize
from corex_ops.reference.linear import swiglu
from corex_ops.reference.moe import split_for_gathering
from model_patches.blocks import torch_loops
from model_patches.blocks.projection import ops_for
from model_patches.dispatch import table

_EXPERTS_AT_ONCE = 16


def expert_outputs(
    path: table.Path, site: table.Site, x: Tensor, w13: Weight, w2: Weight, ids: Tensor
) -> Tensor:
    if path == table.DIRECT_ROUTED:
        return _direct(x, w13, w2, ids)
    if path == table.GROUPED_GEMM:
        return _grouped(site, x, w13, w2, ids)
    if path == table.WEIGHT_GATHER and isinstance(w13, Tensor) and isinstance(w2, Tensor):
        token_bytes = ids.shape[1] * (w13[0].numel() + w2[0].numel()) * x.element_size()
        parts = split_for_gathering(token_bytes, x, ids)
        return torch.cat([_gathered(tokens, w13, w2, chosen) for tokens, chosen in parts])
    if path == table.EVERY_EXPERT:
        return _masked(x, w13, w2, ids)
    return torch_loops.each_expert(x, w13, w2, ids)


def _direct(x: Tensor, w13: Weight, w2: Weight, ids: Tensor) -> Tensor:
    # To the down projection, each route is a token with one expert.
    activated, routes = corex_ops.experts_up(x, w13, ids).flatten(0, 1), ids.view(-1, 1)
    ones = torch.ones_like(routes, dtype=torch.float32)
    return corex_ops.experts_down(activated[:, None], w2, routes, ones).unflatten(0, ids.shape)


def _grouped(site: table.Site, x: Tensor, w13: Weight, w2: Weight, ids: Tensor) -> Tensor:
    positions, routes, sizes = ops_for("sorting", site).sort_routes(ids.flatten(), w2.shape[0])
    rows = corex_ops.gather_rows(x[:, None], routes // ids.shape[1])[:, 0]
    gate, up = corex_ops.grouped_linear(rows, w13, sizes)[:, None].chunk(2, dim=2)
    outputs = corex_ops.grouped_linear(corex_ops.silu_gate(up, gate)[:, 0], w2, sizes)
    return corex_ops.gather_rows(outputs[:, None], positions)[:, 0].unflatten(0, ids.shape)


def _gathered(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor) -> Tensor:
    routes, rows = ids.flatten(), w13.shape[1]
    ups = corex_ops.gather_rows(w13, routes).unflatten(0, ids.shape).flatten(1, 2)
    both = F.linear(x, ups[0]) if x.shape[0] == 1 else torch.bmm(ups, x[:, :, None])
    activated = swiglu(both.reshape(routes.shape[0], rows))
    outputs = torch.bmm(corex_ops.gather_rows(w2, routes), activated[:, :, None])
    return outputs[:, :, 0].unflatten(0, ids.shape)


def _masked(x: Tensor, w13: Weight, w2: Weight, ids: Tensor) -> Tensor:
    outputs = x.new_zeros((*ids.shape, x.shape[1]))
    tokens = torch.arange(x.shape[0], device=x.device)[:, None]
    for first in range(0, w2.shape[0], _EXPERTS_AT_ONCE):
        some = slice(first, first + _EXPERTS_AT_ONCE)
        up, down = dequantize(w13[some], x.dtype), dequantize(w2[some], x.dtype)
        products = swiglu(x @ up.mT) @ down.mT
        index = (ids.long() - first).clamp(0, products.shape[0] - 1)
        outputs = torch.where((ids == first + index)[..., None], products[index, tokens], outputs)
    return outputs
