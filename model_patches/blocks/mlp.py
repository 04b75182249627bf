"""The gated MLP: a dense model's, and the shared expert."""

from typing import NamedTuple

from torch import Tensor

from corex_ops.reference.linear import product
from model_patches.blocks.projection import (
    EngineLinear,
    InputNorm,
    Weight,
    normalize,
    on_our_kernel,
    ops_for,
    project,
    site_of,
    site_with,
)
from model_patches.dispatch.table import LINEAR
from model_patches.paths import choose


class MlpWeights(NamedTuple):
    gate_up: Weight  # (2I, H), gate rows then up rows
    down: Weight  # (H, I)


def _activations(
    x: Tensor, weight: Weight, norm: InputNorm | None, static_weights: bool
) -> tuple[Tensor, Tensor]:
    if isinstance(weight, EngineLinear):
        (both,), residual = project(x, [weight], norm, step="gate and up")
    else:
        path = choose("gate and up", site_with(x, [weight], gated=True))
        if path != LINEAR:
            return on_our_kernel(path, x, [weight], norm, static_weights, gated=True)
        x, residual = normalize(x, norm)
        both = product(x, weight)
    gate, up = both[:, None].chunk(2, dim=2)
    return ops_for("activation", site_of(x)).silu_gate(up, gate)[:, 0], residual


def mlp_block(
    x: Tensor, weights: MlpWeights, norm: InputNorm | None = None, *, static_weights: bool = False
) -> tuple[Tensor, Tensor]:
    """The block's output for x (T, H), and the residual stream."""
    activated, residual = _activations(x, weights.gate_up, norm, static_weights)
    (out,), _ = project(activated, [weights.down], static_weights=static_weights)
    return out, residual
