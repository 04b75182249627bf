"""Each op in plain torch, with the same arguments: its specification, and the last fallback.

They take any float dtype, float64 too. Unless a docstring says otherwise, they read nothing back
to the host during CUDA graph capture.
"""

from corex_ops.formats import dequantize
from corex_ops.reference.attention import attention_decode, qk_norm_rope, rotary_embedding
from corex_ops.reference.gdn import (
    gdn_conv,
    gdn_decode,
    gdn_delta_rule,
    gdn_gates,
    gdn_prefill,
    gdn_qk_map,
    gdn_recurrence,
    gdn_verify,
)
from corex_ops.reference.gdn_ring import gdn_replay, gdn_settle
from corex_ops.reference.kv_cache import gather_kv, pack_blocks, scatter_blocks, write_kv
from corex_ops.reference.linear import linear, norm_linear, sigmoid_gate, silu_gate
from corex_ops.reference.moe import (
    experts_down,
    experts_up,
    fused_moe,
    norm_fused_moe,
    reduce_experts,
    topk_softmax,
)
from corex_ops.reference.norm import (
    add_rms_norm,
    apply_inverse_rms,
    gated_rms_norm,
    rms_norm_into,
    widen_and_square,
)
from corex_ops.reference.paged_attention import paged_attention
from corex_ops.reference.sorted_experts import gather_rows, grouped_linear, sort_routes

__all__ = [
    "add_rms_norm",
    "apply_inverse_rms",
    "attention_decode",
    "dequantize",
    "experts_down",
    "experts_up",
    "fused_moe",
    "gated_rms_norm",
    "gather_kv",
    "gather_rows",
    "gdn_conv",
    "gdn_decode",
    "gdn_delta_rule",
    "gdn_gates",
    "gdn_prefill",
    "gdn_qk_map",
    "gdn_recurrence",
    "gdn_replay",
    "gdn_settle",
    "gdn_verify",
    "grouped_linear",
    "linear",
    "norm_fused_moe",
    "norm_linear",
    "pack_blocks",
    "paged_attention",
    "qk_norm_rope",
    "reduce_experts",
    "rms_norm_into",
    "rotary_embedding",
    "scatter_blocks",
    "sigmoid_gate",
    "silu_gate",
    "sort_routes",
    "topk_softmax",
    "widen_and_square",
    "write_kv",
]
