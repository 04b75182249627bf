"""Attention over a paged cache, and what a layer does to its queries and keys before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corex_ops._library import fake, kernels


def qk_norm_rope(
    query: Tensor,
    key: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    sections: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Normalises each head of query (T, Hq, D) and key (T, Hkv, D), and rotates its first R.

    The norms scale by 1 + weight. A row of cos_sin (P, R) holds cosines, then sines. `positions` is
    (T,), or (3, T) for interleaved M-RoPE, with `sections` counting each axis's frequencies.
    """
    return kernels.qk_norm_rope(
        query, key, query_weight, key_weight, eps, positions, cos_sin, sections
    )


@fake("qk_norm_rope")
def _(query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


def rotary_embedding(
    query: Tensor, key: Tensor | None, positions: Tensor, cos_sin: Tensor, neox: bool = True
) -> None:
    """Rotates, in place, the first R of each head of query (T, Hq, D) and key (T, Hkv, D).

    A row of cos_sin (P, R) holds cosines, then sines. Element i pairs with i + R/2 if `neox`, and
    otherwise 2i pairs with 2i + 1.
    """
    kernels.rotary_embedding(query, key, positions, cos_sin, neox)


@fake("rotary_embedding")
def _(*_: object) -> None:
    return None


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
    starts: Tensor | None = None,
    causal: bool = True,
    new_key: Tensor | None = None,
    new_value: Tensor | None = None,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output for query (T, Hq, D), and the fp32 log-sum-exp (T, Hq) of its scaled scores.

    Sequence b has queries starts[b] to starts[b + 1], or query b alone. Its keys are `lengths[b]`
    tokens in the blocks `block_table[b]`, then its rows of new_key (T, Hkv, D), if given. If
    `causal`, its queries are its last tokens. A query without keys gives zeros and -inf.

    A cache is (N, Hkv, block, D) or (N, Hkv, block, D/x, x), with any strides.
    """
    return kernels.paged_attention(
        query,
        key_cache,
        value_cache,
        block_table,
        lengths,
        scale,
        starts,
        causal,
        new_key,
        new_value,
        invariant,
    )


@fake("paged_attention")
def _(query: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def attention_decode(
    query: Tensor,
    gate: Tensor,
    key: Tensor,
    value: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
    sections: Sequence[int] = (),
) -> Tensor:
    """`qk_norm_rope`, `write_kv`, `paged_attention` and `sigmoid_gate`, for one token a sequence.

    `lengths` count that token. A row of padding has the slot -1 and the length 0.
    """
    rotation = query_weight, key_weight, eps, positions, cos_sin
    sequences = key_cache, value_cache, slots, block_table, lengths, scale
    return kernels.attention_decode(query, gate, key, value, *rotation, *sequences, sections)


@fake("attention_decode")
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)
