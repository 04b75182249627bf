"""The gated MLP: a dense model's, and the shared expert."""

from typing import NamedTuple

from torch import Tensor

from corex_ops.quantized import formats_of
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
)
from model_patches.paths import LINEAR, choose


class MlpWeights(NamedTuple):
    gate_up: Weight  # (2I, H), gate rows then up rows
    down: Weight  # (H, I)


def _activations(
    x: Tensor, weight: Weight, norm: InputNorm | None, static_weights: bool
) -> tuple[Tensor, Tensor]:
    site = site_of(x, outputs=(weight.shape[0],), formats=formats_of([weight]))
    if isinstance(weight, EngineLinear):
        (both,), residual = project(x, [weight], norm, step="gate and up")
    elif (path := choose("gate and up", site)) == LINEAR:
        x, residual = normalize(x, norm)
        both = product(x, weight)
    else:
        return on_our_kernel(path, x, [weight], norm, static_weights, gated=True)
    gate, up = both[:, None].chunk(2, dim=2)
    return ops_for("activation", site).silu_gate(up, gate)[:, 0], residual


def mlp_block(
    x: Tensor, weights: MlpWeights, norm: InputNorm | None = None, *, static_weights: bool = False
) -> tuple[Tensor, Tensor]:
    """The block's output for x (T, H), and the residual stream."""
    activated, residual = _activations(x, weights.gate_up, norm, static_weights)
    (out,), _ = project(activated, [weights.down], static_weights=static_weights)
    return out, residual
