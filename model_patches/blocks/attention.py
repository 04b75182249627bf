"""The gated attention mixer, around the caller's attention over its cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

import corex_ops
from model_patches.blocks.paged_attention import PagedDecode
from model_patches.blocks.projection import InputNorm, Weight, ops_for, project, site_of
from model_patches.dispatch.table import STEPS
from model_patches.paths import choose


class AttentionWeights(NamedTuple):
    qkv: Weight  # ((2·Hq + 2·Hkv)·D, H): each query head and then its gate, all k, all v
    query_norm: Tensor  # (D,)
    key_norm: Tensor  # (D,)
    eps: float
    out: Weight  # (H, Hq·D)
    cos_sin: Tensor  # (positions, R): cosines, then sines
    sections: Sequence[int] = ()  # of interleaved M-RoPE


class AttentionInputs(NamedTuple):
    query: Tensor  # (T, Hq, D)
    gate: Tensor  # (T, Hq, D)
    key: Tensor  # (T, Hkv, D)
    value: Tensor  # (T, Hkv, D)


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attention_block(
    x: Tensor,
    weights: AttentionWeights,
    positions: Tensor,
    attend: Attend | PagedDecode,
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mixer's output for x (T, H), and the residual stream.

    `attend` takes q (T, Hq, D) and k and v (T, Hkv, D), stores the last two, and gives Hq·D values
    a token. A `PagedDecode` does that in fewer launches.
    """
    inputs, residual = project_inputs(x, weights, norm, static_weights=static_weights)
    if not isinstance(attend, PagedDecode):
        gated = _in_steps(inputs, weights, positions, attend)
    elif attend.has_prompts:
        gated = x.new_empty(inputs.gate.shape)
        prefill_into(gated, inputs, weights, positions, attend)
    else:
        gated = _decode(inputs, weights, positions, attend)
    (out,), _ = project(gated.flatten(1), [weights.out], static_weights=static_weights)
    return out, residual


def project_inputs(
    x: Tensor, w: AttentionWeights, norm: InputNorm | None = None, *, static_weights: bool = False
) -> tuple[AttentionInputs, Tensor]:
    """The heads, and the residual stream."""
    size = w.query_norm.shape[0]
    query_heads = w.out.shape[1] // size
    key_heads = w.qkv.shape[0] // size // 2 - query_heads
    (qkv,), residual = project(x, [w.qkv], norm, static_weights=static_weights)
    heads = qkv.unflatten(1, (2 * (query_heads + key_heads), size))
    gated_queries, key, value = heads.split([2 * query_heads, key_heads, key_heads], dim=1)
    return AttentionInputs(gated_queries[:, 0::2], gated_queries[:, 1::2], key, value), residual


def prefill_into(
    out: Tensor, inputs: AttentionInputs, w: AttentionWeights, positions: Tensor, batch: PagedDecode
) -> None:
    """What goes into the output projection, (T, Hq, D), for a batch that `has_prompts`."""
    if choose("attention prefill", site_of(inputs.query)) == STEPS:
        out.copy_(_in_steps(inputs, w, positions, batch.attend))
        return
    arguments = *inputs, *_rotation(w, positions), *_cache(batch), batch.starts
    corex_ops.attention_prefill(out, *arguments, w.sections, batch.queries, *batch.scales)


def _decode(
    inputs: AttentionInputs, w: AttentionWeights, positions: Tensor, batch: PagedDecode
) -> Tensor:
    if choose("attention decode", site_of(inputs.query)) == STEPS:
        return _in_steps(inputs, w, positions, batch.attend)
    arguments = *inputs, *_rotation(w, positions), *_cache(batch), w.sections
    starts = batch.starts if batch.queries > 1 else None
    return corex_ops.attention_decode(*arguments, starts, batch.queries, *batch.scales)


def _in_steps(
    inputs: AttentionInputs, w: AttentionWeights, positions: Tensor, attend: Attend
) -> Tensor:
    (query, gate, key, value), site = inputs, site_of(inputs.query)
    rotation = *_rotation(w, positions), w.sections
    query, key = ops_for("q/k norm", site).qk_norm_rope(query, key, *rotation)
    attended = attend(query, key, value).reshape(gate.shape)
    return ops_for("output gate", site).sigmoid_gate(attended, gate)


def _rotation(
    w: AttentionWeights, positions: Tensor
) -> tuple[Tensor, Tensor, float, Tensor, Tensor]:
    return w.query_norm, w.key_norm, w.eps, positions, w.cos_sin


def _cache(batch: PagedDecode) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, float]:
    caches = batch.key_cache, batch.value_cache
    return *caches, batch.slots, batch.block_table, batch.lengths, batch.scale
