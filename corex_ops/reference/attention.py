"""What an attention layer does around the attention itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corex_ops.reference.kv_cache import write_kv
from corex_ops.reference.linear import sigmoid_gate
from corex_ops.reference.norm import normalized, widen
from corex_ops.reference.paged_attention import paged_attention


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
    half = cos_sin.shape[1] // 2
    table = widen(cos_sin[positions.long()])
    if positions.dim() == 2:
        time, height, width = table
        table = time.clone()
        for axis, source in ((1, height), (2, width)):
            for first in (0, half):
                turns = slice(first + axis, first + min(3 * sections[axis], half), 3)
                table[:, turns] = source[:, turns]
    q = normalized(query, eps) * (1 + widen(query_weight))
    k = normalized(key, eps) * (1 + widen(key_weight))
    rotary_embedding(q, k, torch.arange(len(table), device=table.device), table)
    return q.to(query.dtype), k.to(key.dtype)


def rotary_embedding(
    query: Tensor, key: Tensor | None, positions: Tensor, cos_sin: Tensor, neox: bool = True
) -> None:
    """Rotates, in place, the first R of each head of query (T, Hq, D) and key (T, Hkv, D).

    A row of cos_sin (P, R) holds cosines, then sines. Element i pairs with i + R/2 if `neox`, and
    otherwise 2i pairs with 2i + 1.
    """
    half = cos_sin.shape[1] // 2
    table = widen(cos_sin[positions.long()])
    cos, sin = table[:, None, :half], table[:, None, half:]
    one = slice(0, half) if neox else slice(0, 2 * half, 2)
    other = slice(half, 2 * half) if neox else slice(1, 2 * half, 2)
    for x in (query,) if key is None else (query, key):
        first, second = widen(x[..., one]), widen(x[..., other])
        x[..., one], x[..., other] = first * cos - second * sin, second * cos + first * sin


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
    starts: Tensor | None = None,
    decode_queries: int = 1,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    """`qk_norm_rope`, `write_kv`, `paged_attention` and `sigmoid_gate`, for a few tokens each.

    Sequence b has row b, or rows starts[b] to starts[b + 1]: at most `decode_queries` of them. They
    are the last of its `lengths[b]` tokens, their slots are those places, and no other sequence
    reads them. A row of padding has the slot -1, and is in no sequence or has the length 0.
    """
    query, key = qk_norm_rope(
        query, key, query_weight, key_weight, eps, positions, cos_sin, sections
    )
    write_kv(key, value, key_cache, value_cache, slots, key_scale, value_scale)
    sequences = block_table, lengths, scale, starts, starts is not None
    out, _ = paged_attention(
        query, key_cache, value_cache, *sequences, key_scale=key_scale, value_scale=value_scale
    )
    return sigmoid_gate(out, gate)


def attention_prefill(
    out: Tensor,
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
    starts: Tensor,
    sections: Sequence[int] = (),
    decode_queries: int = 1,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """`qk_norm_rope`, `write_kv`, `paged_attention` and `sigmoid_gate` into `out`, for any batch.

    All tokens are cached before any attends, so a sequence may read what another writes. Rows
    past the end of `slots` are not cached.
    """
    query, key = qk_norm_rope(
        query, key, query_weight, key_weight, eps, positions, cos_sin, sections
    )
    count = len(slots)
    write_kv(key[:count], value[:count], key_cache, value_cache, slots, key_scale, value_scale)
    sequences = block_table, lengths, scale, starts
    attended, _ = paged_attention(
        query, key_cache, value_cache, *sequences, key_scale=key_scale, value_scale=value_scale
    )
    out.copy_(sigmoid_gate(attended, gate))
