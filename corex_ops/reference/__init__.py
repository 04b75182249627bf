"""Each op in plain torch, with the same arguments: its specification, and the last fallback.

They take any float dtype, float64 too. Unless a docstring says otherwise, they read nothing back
to the host during CUDA graph capture.
"""

from corex_ops.formats import dequantize as dequantize
from corex_ops.reference.attention import (
    attention_decode as attention_decode,
    attention_prefill as attention_prefill,
    qk_norm_rope as qk_norm_rope,
    rotary_embedding as rotary_embedding,
)
from corex_ops.reference.gdn import (
    gdn_conv as gdn_conv,
    gdn_decode as gdn_decode,
    gdn_delta_rule as gdn_delta_rule,
    gdn_gates as gdn_gates,
    gdn_qk_map as gdn_qk_map,
    gdn_recurrence as gdn_recurrence,
    gdn_verify as gdn_verify,
)
from corex_ops.reference.gdn_prompts import gdn_prefill as gdn_prefill
from corex_ops.reference.gdn_ring import gdn_replay as gdn_replay, gdn_settle as gdn_settle
from corex_ops.reference.kv_cache import (
    gather_kv as gather_kv,
    pack_blocks as pack_blocks,
    scatter_blocks as scatter_blocks,
    write_kv as write_kv,
)
from corex_ops.reference.linear import (
    best_rows as best_rows,
    linear as linear,
    norm_linear as norm_linear,
    sigmoid_gate as sigmoid_gate,
    silu_gate as silu_gate,
)
from corex_ops.reference.moe import (
    experts_down as experts_down,
    experts_up as experts_up,
    fused_moe as fused_moe,
    norm_fused_moe as norm_fused_moe,
    reduce_experts as reduce_experts,
    topk_softmax as topk_softmax,
)
from corex_ops.reference.norm import (
    add_rms_norm as add_rms_norm,
    apply_inverse_rms as apply_inverse_rms,
    gated_rms_norm as gated_rms_norm,
    rms_norm_into as rms_norm_into,
    widen_and_square as widen_and_square,
)
from corex_ops.reference.paged_attention import paged_attention as paged_attention
from corex_ops.reference.sampling import (
    offer_tokens as offer_tokens,
    sample as sample,
    sample_offers as sample_offers,
)
from corex_ops.reference.sorted_experts import (
    gather_rows as gather_rows,
    grouped_linear as grouped_linear,
    sort_routes as sort_routes,
)
