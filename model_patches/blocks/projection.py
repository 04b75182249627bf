"""Projections, and the norm that opens each half of a layer."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import corex_ops
from corex_ops import formats, planner, reference
from corex_ops._old_torch import is_compiling
from corex_ops.formats import formats_of
from corex_ops.reference.linear import product
from model_patches import flags
from model_patches.dispatch.table import APART, ENGINE, FP8_LINEAR, LINEAR, TORCH, Path, Site
from model_patches.paths import choose, count


class InputNorm(NamedTuple):
    """Adds `residual` to a block's input, then normalises the sum and scales it by 1 + `weight`."""

    residual: Tensor | None
    weight: Tensor
    eps: float


class EngineLinear(NamedTuple):
    """Stands in for a weight that only the serving engine can apply, as one with an adapter."""

    shape: Sequence[int]
    apply: Callable[[Tensor], Tensor]


Weight = formats.Weight | EngineLinear

_MOST_SIDE_BY_SIDE = 256  # tokens


def ops_for(step: str, site: Site) -> ModuleType:
    """For a step that is one op: the module to take it from."""
    return reference if choose(step, site) == TORCH else corex_ops


def site_of(x: Tensor, **rest: Any) -> Site:
    return Site(x.device, x.dtype, x.shape[0], x.shape[-1], **rest)


def site_with(
    x: Tensor, weights: Sequence[formats.Weight], gated: bool = False, top_k: int = 0, **rest: Any
) -> Site:
    described = [planner.describe(weight) for weight in weights]
    switches = planner.switches(x.device, x.dtype, described, gated, top_k)
    return site_of(x, formats=formats_of(weights), switches=switches, **rest)


def normalize(x: Tensor, norm: InputNorm | None) -> tuple[Tensor, Tensor]:
    """The block's input and the residual stream. Without a norm, both are x."""
    return (x, x) if norm is None else ops_for("norm", site_of(x)).add_rms_norm(x, *norm)


def project(
    x: Tensor,
    weights: Sequence[Weight],
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
    step: str = "projections",
) -> tuple[Sequence[Tensor], Tensor]:
    """x (T, H) times each of `weights`, and the residual stream."""
    tensors = [weight for weight in weights if not isinstance(weight, EngineLinear)]
    is_ours = len(tensors) == len(weights)
    path = choose(step, site_with(x, tensors, is_joint=len(tensors) > 1)) if is_ours else APART
    if path == APART:
        x, residual = normalize(x, norm)
        return [_project_one(x, weight, static_weights, step) for weight in weights], residual
    if path == LINEAR:
        x, residual = normalize(x, norm)
        return _library_products(x, tensors), residual
    out, residual = on_our_kernel(path, x, tensors, norm, static_weights)
    outputs = [weight.shape[0] for weight in tensors]
    return [out] if len(tensors) == 1 else out.split(outputs, dim=1), residual


@cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def _library_products(x: Tensor, weights: Sequence[formats.Weight]) -> list[Tensor]:
    """A second weight is mostly narrow, and would leave a GPU idle. So it runs beside the first."""
    if len(weights) != 2 or not x.is_cuda or is_compiling() or len(x) > _MOST_SIDE_BY_SIDE:
        return [product(x, weight) for weight in weights]
    main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
    # The two waits also keep either stream from reusing memory that the other still reads.
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            second = product(x, weights[1])
        return [product(x, weights[0]), second]
    finally:
        main.wait_stream(side)


def _project_one(x: Tensor, weight: Weight, static_weights: bool, step: str) -> Tensor:
    if isinstance(weight, EngineLinear):
        count(step, ENGINE.name)
        return weight.apply(x)
    return project(x, [weight], static_weights=static_weights, step=step)[0][0]


def on_our_kernel(
    path: Path,
    x: Tensor,
    weights: Sequence[formats.Weight],
    norm: InputNorm | None,
    static: bool,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    options = static, gated, flags._BATCH_INVARIANT, path == FP8_LINEAR
    if norm is None:
        return corex_ops.linear(x, weights, None, *options), x
    return corex_ops.norm_linear(x, *norm, weights, *options)
