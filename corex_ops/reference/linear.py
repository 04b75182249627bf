"""Projections, and the gates between them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops import _old_torch
from corex_ops.formats import Weight, dequantize
from corex_ops.reference.norm import add_rms_norm, widen


def product(x: Tensor, weight: Weight) -> Tensor:
    return _old_torch.linear(x, dequantize(weight, x.dtype))


def linear(
    x: Tensor, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
) -> Tensor:
    products = [product(x, weight) for weight in weights]
    out = torch.cat([swiglu(both) for both in products] if gated else products, dim=-1)
    return out if bias is None else (out + bias).to(x.dtype)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weights: Sequence[Weight],
    *,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    return linear(normed, weights, gated=gated), total


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x · sigmoid(gate). Both are (T, N, D)."""
    return (widen(x) * torch.sigmoid(widen(gate))).to(x.dtype)


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x · silu(gate). Both are (T, N, D)."""
    return (widen(x) * F.silu(widen(gate))).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[-1] // 2
    return silu_gate(gate_up[..., width:], gate_up[..., :width])


def _best(scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last dimension: the lowest row of those with the top score, and that score."""
    scores = scores.masked_fill(scores.isnan(), -torch.inf)
    top = scores.amax(-1, keepdim=True)
    return torch.where(scores == top, rows, torch.iinfo(rows.dtype).max).amin(-1), top[..., 0]


def best_rows(x: Tensor, weight: Weight, rough: Tensor) -> tuple[Tensor, Tensor]:
    count, (_, groups, places) = weight.shape[0], rough.shape
    rows = torch.arange(groups * places, device=x.device).view(places, groups).T[:count]
    rough = rough[:, :count].masked_fill(rows >= count, -torch.inf)
    candidates, _ = _best(rough, rows)
    exact = widen(dequantize(weight, widen(x).dtype)[candidates])
    return _best((exact * widen(x)[:, None]).sum(-1), candidates)
