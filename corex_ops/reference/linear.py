"""Projections, and the gates between them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops.reference.norm import add_rms_norm, widen


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    out = torch.cat([F.linear(x, weight) for weight in weights], dim=-1)
    return out if bias is None else (out + bias).to(x.dtype)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor, eps: float, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    return linear(normed, weights), total


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (widen(x) * torch.sigmoid(widen(gate))).to(x.dtype)


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (widen(x) * F.silu(widen(gate))).to(x.dtype)
