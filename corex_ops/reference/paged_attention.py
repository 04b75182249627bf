"""Causal attention over a paged KV cache.

A cache is a (blocks, Hkv, block_size, D) view with any strides. Only the entries of live tokens
are read: the rest of a page may hold another layer's state, and a masked NaN still spreads.
"""

import torch
import torch.nn.functional as F

# Queries are taken in chunks with at most this many scores: 64 MiB of fp32.
_MAX_SCORES = 1 << 24


def write_kv(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    """Store (T, Hkv, D) keys and values at `slots`, each `block * block_size + offset`.

    A negative slot marks padding, and so do rows past the end of `slots`.
    """
    rows = (slots >= 0).nonzero().squeeze(1)
    live = slots[rows].long()
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[live // block_size, :, live % block_size] = new[rows].to(cache.dtype)


def gather_tokens(cache: torch.Tensor, blocks: torch.Tensor, length: int) -> torch.Tensor:
    """The first `length` tokens of the sequence that owns `blocks`, as (Hkv, length, D)."""
    block_size = cache.shape[2]
    if length > len(blocks) * block_size:
        raise ValueError(f"{length} tokens do not fit in {len(blocks)} blocks of {block_size}")
    positions = torch.arange(length, device=cache.device)
    return cache[blocks.long()[positions // block_size], :, positions % block_size].transpose(0, 1)


def causal_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    """Attend, in fp32, from the last T of a sequence's L tokens.

    query: (T, Hq, D). key, value: (Hkv, L, D). Returns (T, Hq, D) in the query's dtype.
    """
    count, heads, _ = query.shape
    kv_heads, length, _ = key.shape
    if count > length:
        raise ValueError(f"a sequence of {length} tokens cannot have {count} queries")
    group = heads // kv_heads
    key, value = key.float()[None], value.float()[None]
    output = query.new_empty(count, heads, value.shape[-1])
    step = max(1, _MAX_SCORES // max(1, heads * length))
    for start in range(0, count, step):
        chunk = query[start : start + step].float()
        seen = length - count + start + len(chunk)
        positions = torch.arange(seen, device=query.device)
        visible = positions <= positions[-len(chunk) :].repeat(group)[:, None]
        # The heads that share a KV head become extra query rows, so K and V are not repeated.
        rows = chunk.transpose(0, 1).reshape(1, kv_heads, group * len(chunk), -1)
        attended = F.scaled_dot_product_attention(
            rows, key[:, :, :seen], value[:, :, :seen], attn_mask=visible, scale=scale
        )
        output[start : start + step] = attended.reshape(heads, len(chunk), -1).transpose(0, 1)
    return output


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Attend from a packed batch of queries whose own keys and values are already cached.

    query: (T, Hq, D). block_table: (B, max blocks). query_start_loc: (B + 1,) row offsets.
    seq_lens: (B,), the queries included. Returns (T, Hq, D), zero in rows of no sequence.
    The lengths are read on the host, so this cannot run under CUDA graph capture.
    """
    output = query.new_zeros(*query.shape[:2], value_cache.shape[-1])
    offsets = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = offsets[row : row + 2]
        if start < end:
            key = gather_tokens(key_cache, block_table[row], length)
            value = gather_tokens(value_cache, block_table[row], length)
            output[start:end] = causal_attention(query[start:end], key, value, scale)
    return output
