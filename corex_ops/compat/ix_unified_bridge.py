"""One front over a layer's common ops."""

from corex_ops.compat._bridge_attention import (
    flash_attn_prefill,
    paged_attention,
    reshape_and_cache,
    rotary_embedding,
)
from corex_ops.compat._bridge_layers import fused_add_rms_norm, linear, rms_norm, silu_and_mul
from corex_ops.compat._bridge_moe import (
    fused_moe_forward,
    moe_combine_result,
    moe_expand_input,
    moe_gen_idx,
    moe_group_gemm,
)
from corex_ops.compat.corex_moe_topk_softmax import moe_topk_softmax

__all__ = [
    "flash_attn_prefill",
    "fused_add_rms_norm",
    "fused_moe_forward",
    "linear",
    "moe_combine_result",
    "moe_expand_input",
    "moe_gen_idx",
    "moe_group_gemm",
    "moe_topk_softmax",
    "paged_attention",
    "reshape_and_cache",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
]
