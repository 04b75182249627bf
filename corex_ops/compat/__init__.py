"""The modules and bridges that CoreX deployments call, as adapters over our ops.

Each imports even without the kernel library, whose absence then shows in the first call.
See docs/modules.md.
"""

MODULES = (
    "corex_moe_topk_softmax",
    "corex_moe_direct_routed",
    "corex_moe_weight_gather",
    "corex_moe_exact_reduce",
    "corex_moe_index_combine",
    "corex_gdn_causal_conv",
    "corex_gdn_beta_decay",
    "corex_gdn_qk_map",
    "corex_gdn_packed_decode",
    "corex_gdn_gated_norm",
    "corex_gdn_chunk_recurrent",
    "corex_attn_head_rms_norm",
    "corex_paged_kv_gather",
    "corex_fused_paged_prefill",
    "corex_block_major_kv_transfer",
    "ix_unified_bridge",
    "ix_full_bridge",
)
