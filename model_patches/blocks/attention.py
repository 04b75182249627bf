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


def attention_block(
    x: Tensor,
    weights: AttentionWeights,
    positions: Tensor,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] | PagedDecode,
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mixer's output for x (T, H), and the residual stream.

    `attend` takes q (T, Hq, D) and k and v (T, Hkv, D), stores the last two, and gives Hq·D values
    a token. A `PagedDecode` does that in fewer launches.
    """
    w, site, size = weights, site_of(x), weights.query_norm.shape[0]
    query_heads = w.out.shape[1] // size
    key_heads = w.qkv.shape[0] // size // 2 - query_heads
    (qkv,), residual = project(x, [w.qkv], norm, static_weights=static_weights)
    heads = qkv.unflatten(1, (2 * (query_heads + key_heads), size))
    gated_queries, key, value = heads.split([2 * query_heads, key_heads, key_heads], dim=1)
    query, gate = gated_queries[:, 0::2], gated_queries[:, 1::2]

    rotation = w.query_norm, w.key_norm, w.eps, positions, w.cos_sin
    if isinstance(attend, PagedDecode) and choose("attention decode", site_of(query)) != STEPS:
        cache = attend.key_cache, attend.value_cache, attend.slots
        sequences = attend.block_table, attend.lengths, attend.scale
        drafts = attend.starts if attend.queries > 1 else None, attend.queries
        gated = corex_ops.attention_decode(
            query,
            gate,
            key,
            value,
            *rotation,
            *cache,
            *sequences,
            w.sections,
            *drafts,
            *attend.scales,
        )
    else:
        attend = attend.attend if isinstance(attend, PagedDecode) else attend
        query, key = ops_for("q/k norm", site).qk_norm_rope(query, key, *rotation, w.sections)
        attended = attend(query, key, value).reshape(gate.shape)
        gated = ops_for("output gate", site).sigmoid_gate(attended, gate)
    (out,), _ = project(gated.flatten(1), [w.out], static_weights=static_weights)
    return out, residual
