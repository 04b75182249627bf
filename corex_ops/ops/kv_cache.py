"""Copies into and out of a paged KV cache. Between equal dtypes they keep every bit.

A cache of keys or of values is (N, Hkv, block, D) or (N, Hkv, block, D/x, x), with any strides.
"""

from collections.abc import Sequence

from torch import Tensor

from corex_ops._library import fake, kernels


def write_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Stores key and value (T, Hkv, D) at `slots` (T,), each block id · block + offset.

    A negative slot marks padding. A slot named twice gets an unspecified mix of its tokens.
    """
    kernels.write_kv(key, value, key_cache, value_cache, slots)


def gather_kv(
    key_cache: Tensor, value_cache: Tensor, blocks: Tensor, key: Tensor, value: Tensor
) -> None:
    """Fills key and value (T, Hkv, D) with the first T tokens of the sequence that has `blocks`."""
    kernels.gather_kv(key_cache, value_cache, blocks, key, value)


def pack_blocks(
    layers: Sequence[Tensor], blocks: Tensor, staging: Tensor, error_flag: Tensor
) -> None:
    """staging[r, l] = layers[l][:, blocks[r]], for L layers (2, N, P) and staging (R, L, 2, P).

    An id outside [0, N) skips its row and sets error_flag, (1,) int32, to 1.
    """
    kernels.pack_blocks(layers, blocks, staging, error_flag)


def scatter_blocks(
    staging: Tensor, blocks: Tensor, layers: Sequence[Tensor], error_flag: Tensor
) -> None:
    """The reverse of `pack_blocks`. A block named twice gets an unspecified mix of its rows."""
    kernels.scatter_blocks(staging, blocks, layers, error_flag)


@fake("write_kv")
@fake("gather_kv")
@fake("pack_blocks")
@fake("scatter_blocks")
def _(*_: object) -> None:
    return None
