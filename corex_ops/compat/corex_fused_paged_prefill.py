"""Causal attention from one sequence's new tokens, over its cached tokens and themselves."""

import torch
from torch import Tensor

from corex_ops.compat._cache_layout import check_length, token_major
from corex_ops.compat._call import Call
from corex_ops.ops.attention import paged_attention

__all__ = ["forward"]


def forward(
    query: Tensor,
    key_new: Tensor,
    value_new: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_len: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output (Q, Hq, D) and the natural-log lse (Q, Hq). The cache is not written."""
    caches = token_major(key_cache, value_cache)
    check_length("context_len", context_len, block_table, value_cache)
    # Made on the device, since a copy from the host would wait for it.
    lengths = torch.full((1,), context_len, device=query.device)
    starts = torch.arange(2, device=query.device) * len(query)
    with Call("forward", new_key="key_new", new_value="value_new"):
        return paged_attention(
            query, *caches, block_table[None], lengths, scale, starts, True, key_new, value_new
        )
