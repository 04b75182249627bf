"""Attention over a paged cache, and what a layer does to its queries and keys before it."""

import torch

from corex_ops import reference
from corex_ops.ops import op_like

qk_norm_rope = op_like(
    reference.qk_norm_rope, lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape))
)
rotary_embedding = op_like(reference.rotary_embedding)
attention_decode = op_like(reference.attention_decode, lambda q, *_: q.new_empty(q.shape))
attention_prefill = op_like(reference.attention_prefill)
paged_attention = op_like(
    reference.paged_attention,
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)),
)
