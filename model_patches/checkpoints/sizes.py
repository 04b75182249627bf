"""The shapes of the published Qwen3.5 models, and of two small ones for tests."""

import copy
from typing import Any

from model_patches.quantization import names

_DENSE: dict[str, Any] = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "full_attention_interval": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "hidden_act": "silu",
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}
_MOE = _DENSE | {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}


_MIXER = "hidden_size", "num_hidden_layers", "num_attention_heads", "linear_num_value_heads"
MOE_ENTRIES = (
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)


def _size(mixer: tuple[int, ...], mlp: tuple[int, ...] | int, **others: Any) -> dict[str, Any]:
    """`mlp` is a dense model's width, or the values of `MOE_ENTRIES`."""
    if isinstance(mlp, int):
        family = _DENSE | {"num_key_value_heads": 4, "intermediate_size": mlp}
    else:
        family = _MOE | dict(zip(MOE_ENTRIES, mlp, strict=True))
    return copy.deepcopy(family) | dict(zip(_MIXER, mixer, strict=True)) | others


_SMALL = {"vocab_size": 512, "max_position_embeddings": 8192, "linear_num_key_heads": 2}
_ODD = _SMALL | {"vocab_size": 509, "num_key_value_heads": 1, "linear_num_key_heads": 3}
_ODD |= {"linear_key_head_dim": 22, "linear_value_head_dim": 38}

SIZES: dict[str, dict[str, Any]] = {
    "35B-A3B": _size((2048, 40, 16, 32), (256, 8, 512, 512)),
    "122B-A10B": _size((3072, 48, 32, 64), (256, 8, 1024, 1024)),
    "397B-A17B": _size((4096, 60, 32, 64), (512, 10, 1024, 1024)),
    "27B": _size((5120, 64, 24, 48), 17408),
    "4B": _size((2560, 32, 16, 32), 9216, tie_word_embeddings=True),
    # The real head sizes with few heads. Everything divides over two ranks.
    "tiny": _size((256, 4, 4, 4), (8, 2, 64, 64), **_SMALL),
    # Sizes that fit no tile or vector width, to reach the edge of every loop. transformers' default
    # for experts, a grouped GEMM, needs rows that are multiples of 16 bytes.
    "odd": _size((250, 4, 3, 9), (7, 3, 74, 53), **_ODD, experts_implementation="eager"),
}


def block_fp8(config: dict[str, Any]) -> dict[str, Any]:
    """As Qwen publishes it: every projection but the gates."""
    plain = ["lm_head", "model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        modules = ["mlp.gate", "mlp.shared_expert_gate"] if "num_experts" in config else []
        if (layer + 1) % config["full_attention_interval"]:
            modules += [f"linear_attn.{name}" for name in ("conv1d", "in_proj_a", "in_proj_b")]
        plain += [f"model.layers.{layer}.{module}" for module in modules]
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": plain,
    }


def mixed_nvfp4(config: dict[str, Any]) -> dict[str, Any]:
    """As NVIDIA publishes it: the MLPs, the experts and the head in NVFP4, and the rest in FP8."""
    in_fp8, in_nvfp4 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers = {}
    for layer, kind in enumerate(names.layer_types(config)):
        for owner in names.modules_of(kind, config):
            for module in [owner] if owner.endswith("experts") else names.parts_of(owner):
                if not module.endswith(names.GDN_GATES):
                    entry = in_nvfp4 if module.startswith("mlp") else in_fp8
                    layers[f"model.layers.{layer}.{module}"] = entry
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "producer": {"name": "modelopt"},
        "quantized_layers": layers | {names.HEAD: in_nvfp4},
        "ignore": ["mtp*"],
    }


_FP8_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
# The routed experts alone, which are nine tenths of the weights.
_GPTQ_INT4 = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "dynamic": {f"-:.*{module}.*": {} for module in ("attn", "shared_expert", "mtp", "visual")},
}
# Every projection of the dense model but GDN's gates.
_DENSE_INT4 = _GPTQ_INT4 | {"dynamic": {f"-:.*{part}.*": {} for part in ("in_proj_[ab]", "mtp")}}
SIZES |= {
    f"{size}-{name}": copy.deepcopy(SIZES[size]) | {"quantization_config": section}
    for size, name, section in [
        ("35B-A3B", "FP8", block_fp8(SIZES["35B-A3B"])),
        ("35B-A3B", "GPTQ-Int4", _GPTQ_INT4),
        ("122B-A10B", "FP8", block_fp8(SIZES["122B-A10B"])),
        ("122B-A10B", "GPTQ-Int4", _GPTQ_INT4),
        ("397B-A17B", "FP8", block_fp8(SIZES["397B-A17B"])),
        ("27B", "FP8", block_fp8(SIZES["27B"])),
        ("27B", "Int4", _DENSE_INT4),
        ("35B-A3B", "NVFP4", mixed_nvfp4(SIZES["35B-A3B"])),
        ("27B", "NVFP4", mixed_nvfp4(SIZES["27B"]) | _FP8_CACHE),
    ]
}


def text_config(name: str, **overrides: Any) -> dict[str, Any]:
    """A fresh copy of the config of one of `SIZES`, with `overrides` replacing its entries.

    "35B-A3B", "qwen3.5-35b-a3b" and "Qwen/Qwen3.5-35B-A3B" all name the same size.
    """
    wanted = name.lower().removeprefix("qwen/qwen3.5-").removeprefix("qwen3.5-")
    for size, config in SIZES.items():
        if size.lower() == wanted:
            return copy.deepcopy(config | overrides)
    raise ValueError(f"unknown model size {name!r}; choose one of {', '.join(SIZES)}")
