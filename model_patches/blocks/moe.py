"""The mixture of experts, with its shared expert."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import corex_ops
from corex_ops.reference.moe import swiglu
from model_patches.blocks.experts import expert_outputs
from model_patches.blocks.projection import InputNorm, normalize, ops_for, project
from model_patches.paths import ENGINE, STEPS, Site, choose


class MoeWeights(NamedTuple):
    router: Tensor  # (E, H)
    w13: Tensor  # (E, 2I, H), gate rows then up rows
    w2: Tensor  # (E, H, I)
    top_k: int
    shared: tuple[Tensor, ...] = ()  # the shared expert's gate (1, H), w13 (2S, H) and w2 (H, S)
    renormalize: bool = True

    def site(self, x: Tensor, engine_has_kernel: bool) -> Site:
        experts, hidden, width = self.w2.shape
        widths = (width, self.shared[2].shape[1]) if self.shared else (width,)
        return Site(
            x.device, x.dtype, x.shape[0], hidden, experts, 0, engine_has_kernel, self.top_k, widths
        )


def moe_block(
    x: Tensor,
    weights: MoeWeights,
    norm: InputNorm | None = None,
    *,
    engine: Callable[[Tensor], Tensor] | None = None,
    static_weights: bool = False,
    upcoming: Tensor | None = None,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The block's output for x (T, H), and the residual stream.

    `engine` is the serving engine's own block, if it has one for many tokens. `upcoming` is the
    next layer's first weight, which a GPU may fetch early. `padding` (T,) marks tokens whose output
    nobody reads, so that their experts may be skipped.
    """
    w, site = weights, weights.site(x, engine is not None)
    if choose("MoE block", site) != STEPS:
        arguments = w.router, w.w13, w.w2, w.shared, w.top_k, w.renormalize, static_weights
        if norm is None:
            return corex_ops.fused_moe(x, *arguments), x
        return corex_ops.norm_fused_moe(
            x, norm.residual, norm.weight, norm.eps, *arguments, upcoming, padding
        )

    x, residual = normalize(x, norm)
    path = choose("experts", site)
    if engine is not None and path == ENGINE:
        return engine(x), residual
    (logits, *shared), _ = project(x, [w.router, *w.shared[:2]])
    scores, ids = ops_for("routing", site).topk_softmax(logits, w.top_k, w.renormalize)
    outputs = expert_outputs(path, site, x, w.w13, w.w2, ids)
    out = ops_for("reduction", site).reduce_experts(outputs, scores)
    if shared:
        (down,), _ = project(swiglu(shared[1]), w.shared[2:])
        out = out + torch.sigmoid(shared[0]) * down
    return out, residual
