"""One sequence's keys and values, out of the paged cache."""

import torch
from torch import Tensor

from corex_ops.compat._cache_layout import check_length, token_major
from corex_ops.compat._call import Call
from corex_ops.ops.kv_cache import gather_kv

__all__ = ["gather"]


def gather(
    key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_len: int
) -> tuple[Tensor, Tensor]:
    """K (Hkv, D, seq_len) and V (Hkv, seq_len, D), in fp32."""
    caches = token_major(key_cache, value_cache)
    check_length("seq_len", seq_len, block_table, value_cache)
    _, heads, size, _ = value_cache.shape
    key = key_cache.new_empty((heads, size, seq_len), dtype=torch.float32)
    value = key_cache.new_empty((heads, seq_len, size), dtype=torch.float32)
    with Call("gather", blocks="block_table"):
        gather_kv(*caches, block_table, key.permute(2, 0, 1), value.transpose(0, 1))
    return key, value
