"""Attention over a paged cache, and what a layer does to its queries and keys before it."""

import torch
from torch import Tensor

from corex_ops import reference
from corex_ops._library import fake, kernels
from corex_ops.ops import op_like

qk_norm_rope = op_like(
    reference.qk_norm_rope, lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape))
)
rotary_embedding = op_like(reference.rotary_embedding)
attention_decode = op_like(reference.attention_decode, lambda q, *_: q.new_empty(q.shape))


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
    sequences = key_cache, value_cache, block_table, lengths, scale, starts
    return kernels.paged_attention(query, *sequences, causal, new_key, new_value, invariant)


@fake("paged_attention")
def _(query: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
