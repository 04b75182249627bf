"""The mixture of experts, with its shared expert."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import corex_ops
from corex_ops import formats
from corex_ops.reference.moe import own_ids
from model_patches import flags
from model_patches.blocks.experts import expert_outputs
from model_patches.blocks.mlp import MlpWeights, mlp_block
from model_patches.blocks.projection import (
    EngineLinear,
    InputNorm,
    Weight,
    normalize,
    ops_for,
    project,
    site_of,
    site_with,
)
from model_patches.dispatch.table import ENGINE, FP8_MOE, STEPS, Site
from model_patches.paths import choose


class MoeWeights(NamedTuple):
    router: Weight  # (E, H)
    w13: formats.Weight  # (E, 2I, H), gate rows then up rows
    w2: formats.Weight  # (E, H, I)
    top_k: int
    shared: tuple[Weight, ...] = ()  # the shared expert's gate (1, H), w13 (2S, H) and w2 (H, S)
    renormalize: bool = True
    first_expert: int | None = None  # if w13 and w2 hold one rank's experts, the first one's id

    def own_others(self) -> list[formats.Weight] | None:
        """The router and the shared expert, unless one of them is the engine's to apply."""
        others = [w for w in (self.router, *self.shared) if not isinstance(w, EngineLinear)]
        return others if len(others) > len(self.shared) else None

    def site(self, x: Tensor, engine_has_kernel: bool, is_whole: bool = True) -> Site:
        """Of the whole block, or else of the routed experts."""
        weights = [self.w13, self.w2, *(self.own_others() or () if is_whole else ())]
        rest: dict[str, Any] = {
            "experts": self.router.shape[0],
            "engine_has_kernel": engine_has_kernel,
        }
        return site_with(x, weights, top_k=self.top_k, **rest)


def shared_expert(x: Tensor, weights: tuple[Weight, ...]) -> Tensor:
    """Its gated output for a normalised x (T, H)."""
    (gate,), _ = project(x, weights[:1])
    out = mlp_block(x, MlpWeights(*weights[1:]))[0][:, None]
    return ops_for("activation", site_of(x)).sigmoid_gate(out, gate[:, None].expand_as(out))[:, 0]


def _of_one_rank(part: Tensor) -> Tensor:
    return part


def moe_block(
    x: Tensor,
    weights: MoeWeights,
    norm: InputNorm | None = None,
    *,
    engine: Callable[[Tensor], Tensor] | None = None,
    static_weights: bool = False,
    upcoming: formats.Weight | None = None,
    padding: Tensor | None = None,
    sum_ranks: Callable[[Tensor], Tensor] = _of_one_rank,
    next_norm_weight: Tensor | None = None,
    sum_and_norm: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Tensor]:
    """The block's output for x (T, H), and the residual stream.

    `engine` is the serving engine's own block, if it has one for many tokens. `upcoming` is the
    next layer's first weight, which a GPU may fetch early. `padding` (T,) marks tokens whose output
    nobody reads, so that their experts may be skipped. `sum_ranks` joins the ranks' parts of the
    output, which `engine` does by itself.

    With `next_norm_weight` the block also takes the norm that would open the next one, with
    `norm`'s eps, and returns that and the stream. Give the next block no norm. `sum_and_norm`
    may do that and `sum_ranks` at once, given this rank's part and the stream.
    """
    if sum_and_norm and next_norm_weight is None:
        raise ValueError("sum_and_norm needs next_norm_weight, which follows the engine's block")
    if next_norm_weight is not None and norm is None:
        raise ValueError("next_norm_weight needs a norm, for its eps and the residual stream")

    def with_next_norm(out: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if next_norm_weight is None or norm is None:
            return out, residual
        return normalize(out, InputNorm(residual, next_norm_weight, norm.eps))

    def joined(part: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if sum_and_norm:
            return sum_and_norm(part, residual)
        return with_next_norm(sum_ranks(part), residual)

    w, others = weights, weights.own_others()
    if not others and not isinstance(w.router, EngineLinear):
        x, residual = normalize(x, norm)
        routed, _ = moe_block(x, w._replace(shared=()), static_weights=static_weights)
        return joined(routed + shared_expert(x, w.shared), residual)
    if others and (path := choose("MoE block", w.site(x, engine is not None))) != STEPS:
        arguments = others[0], w.w13, w.w2, others[1:], w.top_k, w.renormalize, static_weights
        options = w.first_expert, flags._BATCH_INVARIANT, path == FP8_MOE
        if norm is None:
            return sum_ranks(corex_ops.fused_moe(x, *arguments, *options)), x
        block = x, norm.residual, norm.weight, norm.eps, *arguments, upcoming, padding, *options
        if sum_ranks is _of_one_rank and not sum_and_norm:
            return corex_ops.norm_fused_moe(*block, next_norm_weight)
        return joined(*corex_ops.norm_fused_moe(*block))

    x, residual = normalize(x, norm)
    site = w.site(x, engine is not None, is_whole=False)
    path = choose("experts", site)
    if engine is not None and path == ENGINE:
        return with_next_norm(engine(x), residual)
    (logits,), _ = project(x, [w.router])
    scores, ids = ops_for("routing", site).topk_softmax(logits, w.top_k, w.renormalize)
    ids = own_ids(ids, w.first_expert, w.w2.shape[0])
    outputs = expert_outputs(path, site, x, w.w13, w.w2, ids)
    out = ops_for("reduction", site).reduce_experts(outputs, scores)
    out = out + shared_expert(x, w.shared) if w.shared else out
    return joined(out, residual)
