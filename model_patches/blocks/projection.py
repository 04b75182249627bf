"""Projections, and the norm that opens each half of a layer."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

import corex_ops
from corex_ops import reference
from model_patches.paths import LINEAR, TORCH, Site, choose


class InputNorm(NamedTuple):
    """Adds `residual` to a block's input, then normalises the sum and scales it by 1 + `weight`."""

    residual: Tensor | None
    weight: Tensor
    eps: float


def ops_for(step: str, site: Site) -> ModuleType:
    """For a step that is one op: the module to take it from."""
    return reference if choose(step, site) == TORCH else corex_ops


def site_of(x: Tensor, **rest: Any) -> Site:
    return Site(x.device, x.dtype, x.shape[0], x.shape[-1], **rest)


def normalize(x: Tensor, norm: InputNorm | None) -> tuple[Tensor, Tensor]:
    """The block's input and the residual stream. Without a norm, both are x."""
    return (x, x) if norm is None else ops_for("norm", site_of(x)).add_rms_norm(x, *norm)


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
    step: str = "projections",
) -> tuple[Sequence[Tensor], Tensor]:
    """x (T, H) times each of `weights`, and the residual stream."""
    outputs = tuple(weight.shape[0] for weight in weights)
    if choose(step, site_of(x, outputs=outputs)) == LINEAR:
        x, residual = normalize(x, norm)
        return [F.linear(x, weight) for weight in weights], residual
    if norm is None:
        out, residual = corex_ops.linear(x, weights, None, static_weights), x
    else:
        out, residual = corex_ops.norm_linear(x, *norm, weights, static_weights)
    if len(weights) == 1:
        return [out], residual
    return out.split(outputs, dim=1), residual
