"""Each op in plain torch, with the same arguments: its specification, and the last fallback.

They take any float dtype, float64 too. Unless a docstring says otherwise, they read nothing back
to the host during CUDA graph capture.
"""

from corex_ops.reference.attention import qk_norm_rope
from corex_ops.reference.gdn import gdn_conv, gdn_decode, gdn_delta_rule
from corex_ops.reference.linear import linear, norm_linear, sigmoid_gate, silu_gate
from corex_ops.reference.moe import (
    experts_down,
    experts_up,
    fused_moe,
    norm_fused_moe,
    reduce_experts,
    topk_softmax,
)
from corex_ops.reference.norm import add_rms_norm, gated_rms_norm

__all__ = [
    "add_rms_norm",
    "experts_down",
    "experts_up",
    "fused_moe",
    "gated_rms_norm",
    "gdn_conv",
    "gdn_decode",
    "gdn_delta_rule",
    "linear",
    "norm_fused_moe",
    "norm_linear",
    "qk_norm_rope",
    "reduce_experts",
    "sigmoid_gate",
    "silu_gate",
    "topk_softmax",
]
