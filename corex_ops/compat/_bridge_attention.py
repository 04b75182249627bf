"""The bridges' attention functions, with the meanings that docs/modules-attention.md infers."""

import torch
from torch import Tensor

from corex_ops.compat._cache_layout import require_shape, token_major
from corex_ops.compat._call import Call
from corex_ops.ops import attention, kv_cache


def _as_heads(name: str, x: Tensor, positions: Tensor, head_size: int) -> Tensor:
    """x as (T, heads, head_size): a view, unless its token dimensions cannot be merged."""
    tokens, rest = x.shape[: positions.dim()], x.shape[positions.dim() :]
    is_flat = len(rest) == 1 and head_size > 0 and rest[0] % head_size == 0
    if tokens != positions.shape or not (is_flat or rest[1:] == (head_size,)):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; expected the {tuple(positions.shape)} of "
            f"positions, then whole heads of head_size={head_size}"
        )
    return x.reshape(positions.numel(), rest[0] // head_size if is_flat else rest[0], head_size)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Rotates query and key in place. `positions` is (T,) or (B, S); the heads may be flattened."""
    query_heads = _as_heads("query", query, positions, head_size)
    key_heads = None if key is None else _as_heads("key", key, positions, head_size)
    with Call("rotary_embedding", cos_sin="cos_sin_cache"):
        attention.rotary_embedding(
            query_heads, key_heads, positions.flatten(), cos_sin_cache, is_neox
        )
    if positions.dim() > 1:
        for x, heads in ((query, query_heads), (key, key_heads)):
            if x is not None and heads is not None:
                x.copy_(heads.reshape(x.shape))


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """Stores key and value (T, Hkv, D). A negative slot marks padding."""
    with Call("reshape_and_cache", slots="slot_mapping"):
        kv_cache.write_kv(key, value, *token_major(key_cache, value_cache), slot_mapping.flatten())


def _check_output(output: Tensor, query: Tensor) -> None:
    if (output.shape, output.dtype, output.device) != (query.shape, query.dtype, query.device):
        raise ValueError(
            f"output is {tuple(output.shape)} of {output.dtype} on {output.device}; expected "
            f"{tuple(query.shape)} of {query.dtype} on {query.device}, like query"
        )


def flash_attn_prefill(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    block_tables: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_seq_q: int,
    max_seq_k: int,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Fills and returns `output` for packed queries (T, Hq, D) whose own keys are in the cache.

    The two maxima are hints that our kernel does not need.
    """
    _check_output(output, query)
    require_shape("cu_seq_k", cu_seq_k, 1, "(B + 1,)")
    caches = token_major(key_cache, value_cache)
    with Call(
        "flash_attn_prefill",
        block_table="block_tables",
        starts="cu_seq_q",
        lengths="diff(cu_seq_k)",
    ):
        out, _ = attention.paged_attention(
            query, *caches, block_tables, torch.diff(cu_seq_k), scale, cu_seq_q, is_causal
        )
    return output.copy_(out)


def paged_attention(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
) -> Tensor:
    """Fills and returns `output` for one query (B, Hq, D) a sequence, over its cached tokens.

    `max_context_len` is a hint that our kernel does not need.
    """
    _check_output(output, query)
    caches = token_major(key_cache, value_cache)
    for name, given, actual in (
        ("num_kv_heads", num_kv_heads, value_cache.shape[1]),
        ("block_size", block_size, value_cache.shape[3]),
    ):
        if given != actual:
            raise ValueError(f"{name} is {given}; expected {actual}, as in the caches")
    with Call("paged_attention", block_table="block_tables", lengths="context_lens"):
        out, _ = attention.paged_attention(
            query, *caches, block_tables, context_lens, scale, causal=False
        )
    return output.copy_(out)
