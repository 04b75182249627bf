"""A Qwen3.5 model's parameters, and how vLLM splits them over tensor-parallel ranks."""

from typing import Any

from model_patches.dispatch.config import HEADS, padded_vocabulary
from model_patches.quantization.names import modules_of, shape_of

Shape = tuple[int, ...]


def small_shapes(text: dict[str, Any]) -> dict[str, Shape]:
    """Of all in a layer of either kind that is no projection."""
    channels, hidden = shape_of("in_proj_qkv", text) or (0, 0)
    return {
        **{f"{place}_layernorm.weight": (hidden,) for place in ("input", "post_attention")},
        "linear_attn.conv1d.weight": (channels, 1, text["linear_conv_kernel_dim"]),
        **{f"linear_attn.{n}": (text["linear_num_value_heads"],) for n in ("A_log", "dt_bias")},
        "linear_attn.norm.weight": (text["linear_value_head_dim"],),
        **{f"self_attn.{part}_norm.weight": (text["head_dim"],) for part in "qk"},
    }


def share_of(
    config: dict[str, Any], ranks: int, expert_slices: int | None = None
) -> dict[str, Any]:
    """The config of a whole model whose weights have the shapes of one rank's."""
    parts = dict.fromkeys((*HEADS, "intermediate_size", "shared_expert_intermediate_size"), ranks)
    parts["moe_intermediate_size"] = expert_slices or ranks
    own = config | {name: config[name] // count for name, count in parts.items() if name in config}
    own["num_key_value_heads"] = max(1, config["num_key_value_heads"] // ranks)
    return own | {"vocab_size": padded_vocabulary(config) // ranks}


def weight_shapes(
    config: dict[str, Any], ranks: int, expert_slices: int | None = None
) -> dict[str, Shape]:
    """The shapes on every rank, under the names that the parameters have in vLLM."""
    own = share_of(config, ranks, expert_slices)
    table: Shape = own["vocab_size"], own["hidden_size"]
    shapes = {"embed_tokens.weight": table, **small_shapes(own)}
    modules = modules_of("linear_attention", own) + modules_of("full_attention", own)
    if "num_experts" in own:
        modules = ["mlp.gate", "mlp.shared_expert_gate", *modules]  # in the planner's order
        for stack, leaf in ("w13", "gate_up_proj"), ("w2", "down_proj"):
            matrix = shape_of(f"mlp.experts.{leaf}", own) or ()
            shapes[f"mlp.experts.routed_experts.{stack}_weight"] = own["num_experts"], *matrix
    shapes |= {f"{module}.weight": shape_of(module, own) or (0,) for module in modules}
    shapes |= {"norm.weight": table[1:], "lm_head.weight": table}
    return {name: shape for name, shape in shapes.items() if all(shape)}
