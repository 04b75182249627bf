"""The gated MLP: a dense model's, and the shared expert."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from model_patches.blocks.projection import (
    EngineLinear,
    InputNorm,
    Weight,
    normalize,
    on_our_kernel,
    ops_for,
    project,
    site_of,
)
from model_patches.paths import LINEAR, choose


class MlpWeights(NamedTuple):
    gate_up: Weight  # (2I, H), gate rows then up rows
    down: Weight  # (H, I)


def _activations(
    x: Tensor, weight: Weight, norm: InputNorm | None, static_weights: bool
) -> tuple[Tensor, Tensor]:
    site = site_of(x, outputs=(weight.shape[0],))
    if isinstance(weight, EngineLinear):
        (both,), residual = project(x, [weight], norm, step="gate and up")
    elif choose("gate and up", site) == LINEAR:
        x, residual = normalize(x, norm)
        both = F.linear(x, weight)
    else:
        return on_our_kernel(x, [weight], norm, static_weights, gated=True)
    gate, up = both[:, None].chunk(2, dim=2)
    return ops_for("activation", site).silu_gate(up, gate)[:, 0], residual


def mlp_block(
    x: Tensor, weights: MlpWeights, norm: InputNorm | None = None, *, static_weights: bool = False
) -> tuple[Tensor, Tensor]:
    """The block's output for x (T, H), and the residual stream."""
    activated, residual = _activations(x, weights.gate_up, norm, static_weights)
    (out,), _ = project(activated, [weights.down], static_weights=static_weights)
    return out, residual
