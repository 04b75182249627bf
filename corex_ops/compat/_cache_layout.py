"""CoreX's KV cache layout, as views that the ops take."""

from torch import Tensor


def require_shape(name: str, tensor: Tensor, rank: int, shape: str) -> None:
    if tensor.dim() != rank:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")


def token_major(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """K (N, Hkv, D/x, block, x) and V (N, Hkv, D, block), with the tokens third."""
    require_shape("key_cache", key_cache, 5, "(N, Hkv, D/x, block, x)")
    require_shape("value_cache", value_cache, 4, "(N, Hkv, D, block)")
    blocks, heads, parts, block_size, x = key_cache.shape
    if value_cache.shape != (blocks, heads, parts * x, block_size):
        raise ValueError(
            f"value_cache has shape {tuple(value_cache.shape)}; expected (N={blocks}, "
            f"Hkv={heads}, D={parts * x}, block={block_size}), like key_cache"
        )
    return key_cache.transpose(2, 3), value_cache.transpose(2, 3)


def check_length(name: str, length: int, block_table: Tensor, value_cache: Tensor) -> None:
    """For one sequence, whose length the host knows."""
    require_shape("block_table", block_table, 1, "(blocks,)")
    capacity = len(block_table) * value_cache.shape[3]
    if not 0 <= length <= capacity:
        raise ValueError(f"{name} is {length}; expected 0 to {capacity}, which fills block_table")
