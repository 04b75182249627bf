"""Attention over a paged KV cache.

Only live tokens may reach a product: the rest of a page can hold another layer's state, and a NaN
with a weight of zero still spreads.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from corex_ops.reference.kv_cache import read_tokens
from corex_ops.reference.norm import widen
from corex_ops.support import may_read_values

# Queries are taken in chunks with at most this many scores: 64 MiB of fp32.
MAX_SCORES = 1 << 24
MOST_DECODE_QUERIES = 32


def sequence_spans(
    starts: Tensor, lengths: Tensor, capacity: int, queries_are_cached: bool
) -> Iterator[tuple[int, slice, int]]:
    """Each sequence that has queries, their rows, and its cached length. Waits for the device."""
    spans = zip(pairwise(starts.tolist()), lengths.tolist(), strict=True)
    for sequence, ((first, end), length) in enumerate(spans):
        if first > end:
            raise ValueError(f"starts falls from {first} to {end}; expected ascending offsets")
        if first == end:
            continue
        least = end - first if queries_are_cached else 0
        if not least <= length <= capacity:
            raise ValueError(f"lengths holds {length}; expected {least} to {capacity}")
        yield sequence, slice(first, end), length


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """query: (Q, Hq, D). key, value: (L, Hkv, D). visible: (Q, L)."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,lhd->hgql", grouped, key).mul_(scale)
    lse = scores.masked_fill_(~visible, -math.inf).logsumexp(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill_(lse == -math.inf, 0)
    out = torch.einsum("hgql,lhd->qhgd", weights, value)
    return out.flatten(1, 2), lse[..., 0].flatten(0, 1).T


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
    decode_queries: int = 1,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output for query (T, Hq, D), and the fp32 log-sum-exp (T, Hq) of its scaled scores.

    Sequence b has queries starts[b] to starts[b + 1], or query b alone. Its keys are `lengths[b]`
    tokens in the blocks `block_table[b]`, then its rows of new_key (T, Hkv, D), if given. If
    `causal`, its queries are its last tokens. A query without keys gives zeros and -inf.

    A cache is (N, Hkv, block, D) or (N, Hkv, block, D/x, x), with any strides. `invariant` asks
    the kernel, but not the reference, for bits that do not depend on the batch. Sequences with up
    to `decode_queries` queries, which is at most 32, take the kernel for decodes and drafts. The
    scales are those that `write_kv` had.
    """
    tokens, heads, _ = query.shape
    wide = widen(query)
    out, lse = wide.new_zeros(query.shape), wide.new_full((tokens, heads), -math.inf)
    capacity = block_table.shape[1] * key_cache.shape[2]
    offsets = torch.arange(tokens + 1, device=query.device) if starts is None else starts
    if may_read_values(query):
        spans = list(sequence_spans(offsets, lengths, capacity, causal and new_key is None))
    else:  # Then the masks alone say what belongs to a sequence.
        spans = [(b, slice(0, tokens), capacity) for b in range(len(lengths))]

    for b, span, width in spans:
        length, first, end = lengths[b], offsets[b], offsets[b + 1]
        rows = torch.arange(span.start, span.stop, device=query.device)
        is_own = (rows >= first) & (rows < end)
        positions = torch.arange(width, device=query.device)
        is_live, blocks = positions < length, block_table[b]
        first_of_block = torch.arange(len(blocks), device=query.device) * key_cache.shape[2]
        blocks = blocks.masked_fill((first_of_block >= length) | (first == end), 0)
        key = read_tokens(key_cache, blocks, positions, key_scale)
        value = read_tokens(value_cache, blocks, positions, value_scale)
        # Each key's place in the order of the queries' rows.
        order = positions - length + (end if new_key is None else first)
        if new_key is not None and new_value is not None:
            key, value = torch.cat([key, new_key[span]]), torch.cat([value, new_value[span]])
            is_live, order = torch.cat([is_live, is_own]), torch.cat([order, rows])
        key, value = (
            x.to(wide.dtype).masked_fill_(~is_live[:, None, None], 0) for x in (key, value)
        )

        step = max(1, MAX_SCORES // max(1, heads * len(key)))
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            visible = is_live & (order <= rows[chunk, None]) if causal else is_live[None]
            part, part_lse = _attend(wide[span][chunk], key, value, visible, scale)
            out[span][chunk] = torch.where(is_own[chunk, None, None], part, out[span][chunk])
            lse[span][chunk] = torch.where(is_own[chunk, None], part_lse, lse[span][chunk])
    return out.to(query.dtype), lse
