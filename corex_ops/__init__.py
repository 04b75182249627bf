"""CUDA and CPU kernels for Qwen3.5, as torch ops. `corex_ops.reference` has each in plain torch."""

import sys

from corex_ops import compat
from corex_ops.formats import QuantizedWeight, pack_int4, pack_nvfp4
from corex_ops.ops.attention import (
    attention_decode,
    attention_prefill,
    paged_attention,
    qk_norm_rope,
    rotary_embedding,
)
from corex_ops.ops.gdn import (
    gdn_conv,
    gdn_decode,
    gdn_delta_rule,
    gdn_gates,
    gdn_prefill,
    gdn_qk_map,
    gdn_recurrence,
    gdn_replay,
    gdn_settle,
    gdn_verify,
)
from corex_ops.ops.kv_cache import gather_kv, pack_blocks, scatter_blocks, write_kv
from corex_ops.ops.linear import best_rows, linear, norm_linear, sigmoid_gate, silu_gate
from corex_ops.ops.moe import (
    experts_down,
    experts_up,
    fused_moe,
    norm_fused_moe,
    reduce_experts,
    topk_softmax,
)
from corex_ops.ops.norm import (
    add_rms_norm,
    apply_inverse_rms,
    gated_rms_norm,
    rms_norm_into,
    widen_and_square,
)
from corex_ops.ops.sampling import offer_tokens, sample, sample_offers
from corex_ops.ops.sorted_experts import gather_rows, grouped_linear, sort_routes
from corex_ops.sampling import SamplingSettings, pack_settings
from corex_ops.support import why_not

__all__ = [
    "QuantizedWeight",
    "SamplingSettings",
    "add_rms_norm",
    "apply_inverse_rms",
    "attention_decode",
    "attention_prefill",
    "best_rows",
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
    "offer_tokens",
    "pack_blocks",
    "pack_int4",
    "pack_nvfp4",
    "pack_settings",
    "paged_attention",
    "qk_norm_rope",
    "reduce_experts",
    "rms_norm_into",
    "rotary_embedding",
    "sample",
    "sample_offers",
    "scatter_blocks",
    "sigmoid_gate",
    "silu_gate",
    "sort_routes",
    "topk_softmax",
    "why_not",
    "widen_and_square",
    "write_kv",
]

for _name in compat.MODULES:
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = getattr(compat, _name)
