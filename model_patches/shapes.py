"""How vLLM splits a Qwen3.5 model over tensor-parallel ranks."""

from typing import Any

from model_patches.dispatch.config import HEADS, padded_vocabulary


def _mlp_shapes(config: dict[str, Any], ranks: int, slices: int) -> dict[str, tuple[int, ...]]:
    hidden = config["hidden_size"]
    if "num_experts" not in config:
        width = config["intermediate_size"] // ranks
        return {
            "mlp.gate_up_proj.weight": (2 * width, hidden),
            "mlp.down_proj.weight": (hidden, width),
        }
    experts, width = config["num_experts"], config["moe_intermediate_size"] // slices
    shared = config["shared_expert_intermediate_size"] // ranks
    return {
        "mlp.gate.weight": (experts, hidden),
        "mlp.experts.routed_experts.w13_weight": (experts, 2 * width, hidden),
        "mlp.experts.routed_experts.w2_weight": (experts, hidden, width),
        "mlp.shared_expert_gate.weight": (1, hidden),
        "mlp.shared_expert.gate_up_proj.weight": (2 * shared, hidden),
        "mlp.shared_expert.down_proj.weight": (hidden, shared),
    }


def weight_shapes(
    config: dict[str, Any], ranks: int, expert_slices: int | None = None
) -> dict[str, tuple[int, ...]]:
    """The shapes on every rank, under the names that the parameters have in vLLM."""
    hidden, head = config["hidden_size"], config["head_dim"]
    heads, key_heads, value_heads = (config[name] // ranks for name in HEADS)
    kv_heads = max(1, config["num_key_value_heads"] // ranks)
    values = value_heads * config["linear_value_head_dim"]
    channels = 2 * key_heads * config["linear_key_head_dim"] + values
    projected_heads = heads * (2 if config.get("attn_output_gate", True) else 1) + 2 * kv_heads
    vocabulary = padded_vocabulary(config) // ranks
    shapes: dict[str, tuple[int, ...]] = {
        "embed_tokens.weight": (vocabulary, hidden),
        "input_layernorm.weight": (hidden,),
        "linear_attn.in_proj_qkvz.weight": (channels + values, hidden),
        "linear_attn.in_proj_ba.weight": (2 * value_heads, hidden),
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (value_heads,),
        "linear_attn.dt_bias": (value_heads,),
        "linear_attn.norm.weight": (config["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, values),
        "self_attn.qkv_proj.weight": (projected_heads * head, hidden),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "self_attn.o_proj.weight": (hidden, heads * head),
        "post_attention_layernorm.weight": (hidden,),
        **_mlp_shapes(config, ranks, expert_slices or ranks),
        "norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }
    return {name: shape for name, shape in shapes.items() if all(shape)}
