"""Causal attention over a paged KV cache.

A cache is a view (N, Hkv, block, D) or (N, Hkv, block, D/x, x), with any strides.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import corex_ops
from corex_ops import reference
from corex_ops.reference.paged_attention import MAX_SCORES, sequence_spans
from corex_ops.support import may_read_values
from model_patches import flags
from model_patches.blocks.projection import site_of
from model_patches.dispatch.steps import explain
from model_patches.dispatch.table import GATHER_SDPA, PAGED_ATTENTION, TORCH
from model_patches.paths import choose, report_fallback


class CacheScales(NamedTuple):
    """Of an FP8 cache, as `write_kv` takes them."""

    key_scale: Tensor | None = None
    value_scale: Tensor | None = None


UNSCALED = CacheScales()


class PagedDecode(NamedTuple):
    """A batch whose sequences have up to `queries` tokens each, unless it `has_prompts` too.

    If all have 1, row b is sequence b's token, or padding with a length of zero. With prompts,
    `slots` may end before the padding.
    """

    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor  # (T,): where each token's key and value go, or -1
    block_table: Tensor
    lengths: Tensor  # (B,), with those tokens
    scale: float
    starts: Tensor  # (B + 1,), as `attend_paged` takes them
    queries: int = 1
    scales: CacheScales = UNSCALED
    has_prompts: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.key_cache, self.value_cache
        count = self.slots.shape[0]
        store_kv(key[:count], value[:count], keys, values, self.slots, self.scales)
        sequences = self.block_table, self.lengths, self.scale, self.starts
        return attend_paged(
            query,
            keys,
            values,
            *sequences,
            is_decode=self.queries == 1 and not self.has_prompts,
            decode_queries=self.queries,
            scales=self.scales,
        )


def store_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    scales: CacheScales = UNSCALED,
) -> None:
    """Stores key and value (T, Hkv, D) at `slots`, by torch only if attention is by torch."""
    path, _ = explain("attention", site_of(key))
    ops = reference if path == TORCH else corex_ops
    ops.write_kv(key, value, key_cache, value_cache, slots, *scales)


def attend_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
    starts: Tensor,
    *,
    is_decode: bool = False,
    decode_queries: int = 1,
    scales: CacheScales = UNSCALED,
) -> Tensor:
    """The output for packed queries (T, Hq, D), whose own keys and values are stored already.

    Sequence b has queries starts[b] to starts[b + 1], the last of its `lengths[b]` tokens, and the
    blocks `block_table[b]`. Rows of no sequence give zeros. `is_decode` promises that row b is
    sequence b's only query, or padding with a length of zero. Up to `decode_queries` queries are a
    token and its drafts, and not a prompt.
    """
    arguments = query, key_cache, value_cache, block_table, lengths, scale, starts
    options: dict[str, Any] = {"key_scale": scales.key_scale, "value_scale": scales.value_scale}
    path = choose("attention", site_of(query))
    if flags._BATCH_INVARIANT:
        return corex_ops.paged_attention(*arguments, invariant=True, **options)[0]
    if path == PAGED_ATTENTION and is_decode:
        # That spares a launch. A last token needs no mask, and without one a length may be zero.
        return corex_ops.paged_attention(*arguments[:-1], causal=False, **options)[0]
    if path == GATHER_SDPA and not may_read_values(query):
        reason = "gathering needs the lengths on the host, which a captured graph cannot read"
        report_fallback(f"attention falls back to {TORCH.name}", reason)
        path = TORCH
    if path != GATHER_SDPA:
        ops = reference if path == TORCH else corex_ops
        return ops.paged_attention(*arguments, decode_queries=decode_queries, **options)[0]
    out, (_, kv_heads, block_size) = query.new_zeros(query.shape), key_cache.shape[:3]
    for b, rows, length in sequence_spans(starts, lengths, block_table.shape[1] * block_size, True):
        both = query.new_empty((2, kv_heads, length, query.shape[2]), dtype=torch.float32)
        key, value = both.transpose(1, 2)
        corex_ops.gather_kv(key_cache, value_cache, block_table[b], key, value, *scales)
        _causal_sdpa(query[rows], both[0], both[1], scale, out[rows])
    return out


def _causal_sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, out: Tensor) -> None:
    """query, out: (Q, Hq, D), the last Q of the tokens in key and value (Hkv, L, D)."""
    count, heads, size = query.shape
    kv_heads, length, _ = key.shape
    step = max(1, MAX_SCORES // (heads * length))
    for start in range(0, count, step):
        chunk = query[start : start + step].float()
        seen = length - count + start + len(chunk)
        positions = torch.arange(seen, device=query.device)
        visible = positions <= positions[-len(chunk) :].repeat(heads // kv_heads)[:, None]
        # The heads that share a KV head become extra query rows, so K and V are not repeated.
        rows = chunk.transpose(0, 1).reshape(1, kv_heads, -1, size)
        attended = F.scaled_dot_product_attention(
            rows, key[None, :, :seen], value[None, :, :seen], attn_mask=visible, scale=scale
        )
        out[start : start + step] = attended.reshape(heads, len(chunk), size).transpose(0, 1)
