"""The smaller bridge, whose functions all write in place."""

from corex_ops.compat._bridge_attention import reshape_and_cache, rotary_embedding
from corex_ops.compat._bridge_layers import fused_add_rms_norm, rms_norm
from corex_ops.compat._bridge_layers import silu_and_mul_into as silu_and_mul

__all__ = [
    "fused_add_rms_norm",
    "reshape_and_cache",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
]
