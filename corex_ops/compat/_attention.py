"""Attention on CoreX's KV cache. docs/modules-attention.md infers the bridges' meanings."""

import torch
from torch import Tensor

from corex_ops.compat._adapter import FULL, UNIFIED, Shapes, adapter, flat, require_like
from corex_ops.ops import attention, kv_cache, norm


@adapter("corex_attn_head_rms_norm", x="input")
def prepare(input: Tensor) -> tuple[Tensor, Tensor]:
    """input (R, D) in fp32, and its squares, from which the caller computes the reciprocal RMS."""
    return norm.widen_and_square(input)


@adapter("corex_attn_head_rms_norm", x="input")
def apply_inverse(input: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """input (R, D) · inverse · (1 + weight), in weight's dtype. There are R inverses."""
    rows = Shapes().check("input", input, "R D").shape[0]
    return norm.apply_inverse_rms(input, flat("inverse", inverse, rows), weight, weight_offset=1.0)


def _token_major(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """The views that the ops take, with the tokens third."""
    shapes = Shapes()
    shapes.check("key_cache", key_cache, "N Hkv D/x block x")
    shapes["D"] = shapes["D/x"] * shapes["x"]
    shapes.check("value_cache", value_cache, "N Hkv D block")
    return key_cache.transpose(2, 3), value_cache.transpose(2, 3)


def _check_length(name: str, length: int, block_table: Tensor, value_cache: Tensor) -> None:
    """For one sequence, whose length the host knows."""
    capacity = len(Shapes().check("block_table", block_table, "blocks")) * value_cache.shape[3]
    if not 0 <= length <= capacity:
        raise ValueError(f"{name} is {length}; expected 0 to {capacity}, which fills block_table")


@adapter("corex_paged_kv_gather", blocks="block_table")
def gather(
    key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_len: int
) -> tuple[Tensor, Tensor]:
    """One sequence's K (Hkv, D, seq_len) and V (Hkv, seq_len, D), in fp32."""
    caches = _token_major(key_cache, value_cache)
    _check_length("seq_len", seq_len, block_table, value_cache)
    _, heads, size, _ = value_cache.shape
    key = key_cache.new_empty((heads, size, seq_len), dtype=torch.float32)
    value = key_cache.new_empty((heads, seq_len, size), dtype=torch.float32)
    kv_cache.gather_kv(*caches, block_table, key.permute(2, 0, 1), value.transpose(0, 1))
    return key, value


@adapter("corex_fused_paged_prefill", new_key="key_new", new_value="value_new")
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
    """One sequence's output (Q, Hq, D) and natural-log lse (Q, Hq). The cache is not written."""
    caches = _token_major(key_cache, value_cache)
    _check_length("context_len", context_len, block_table, value_cache)
    # Made on the device, since a copy from the host would wait for it.
    lengths = torch.full((1,), context_len, device=query.device)
    starts = torch.arange(2, device=query.device) * len(query)
    return attention.paged_attention(
        query, *caches, block_table[None], lengths, scale, starts, True, key_new, value_new
    )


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


@adapter(UNIFIED, FULL, cos_sin="cos_sin_cache")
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
    attention.rotary_embedding(query_heads, key_heads, positions.flatten(), cos_sin_cache, is_neox)
    for x, heads in ((query, query_heads), (key, key_heads)):
        if positions.dim() > 1 and x is not None and heads is not None:
            x.copy_(heads.reshape(x.shape))


@adapter(UNIFIED, FULL, slots="slot_mapping")
def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """Stores key and value (T, Hkv, D). A negative slot marks padding."""
    kv_cache.write_kv(key, value, *_token_major(key_cache, value_cache), slot_mapping.flatten())


def _check_output(output: Tensor, query: Tensor) -> None:
    shapes = Shapes()
    shapes.check("query", query, "T Hq D")
    require_like("output", shapes.check("output", output, "T Hq D"), query)


@adapter(UNIFIED, block_table="block_tables", starts="cu_seq_q", lengths="diff(cu_seq_k)")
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
    lengths = torch.diff(Shapes().check("cu_seq_k", cu_seq_k, "B+1"))
    arguments = *_token_major(key_cache, value_cache), block_tables, lengths, scale, cu_seq_q
    return output.copy_(attention.paged_attention(query, *arguments, is_causal)[0])


@adapter(UNIFIED, block_table="block_tables", lengths="context_lens")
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
    arguments = *_token_major(key_cache, value_cache), block_tables, context_lens, scale
    for name, given, dimension in ("num_kv_heads", num_kv_heads, 1), ("block_size", block_size, 3):
        if given != (actual := value_cache.shape[dimension]):
            raise ValueError(f"{name} is {given}; expected {actual}, as in the caches")
    return output.copy_(attention.paged_attention(query, *arguments, causal=False)[0])
