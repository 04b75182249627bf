"""The models that our layers implement."""

import re
from collections.abc import Iterator
from typing import Any

ARCHITECTURES = (
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
)
DRAFTERS = ("Qwen3_5MoeMTP", "Qwen3_5MTP")
# vLLM turns one of those into a classifier or an embedding model under these names.
_CONVERTED = re.compile(
    r"Qwen3_5(Moe)?(For(\w+Classification|TextEncoding|RewardModeling)"
    r"|(Embedding|Classification|Reward|Chat|LMHead)?Model)"
)

# Entries of a model's config with the values that our layers implement. The first is the default.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "is_causal": (True,),
    "qkv_bias": (False,),
    "layer_scale": (False,),
    "linear_allow_neg_eigval": (False,),
}


def is_served(architecture: str) -> bool:
    return architecture in ARCHITECTURES or bool(_CONVERTED.fullmatch(architecture))


def another_architecture(name: str) -> str:
    return f"{name} is another architecture; the plugin serves Qwen3.5"


def model_reasons(text_config: Any) -> Iterator[str]:
    """Why this architecture stays on vLLM's own layers."""
    for name, values in _IMPLEMENTED.items():
        if (value := getattr(text_config, name, values[0])) not in values:
            yield f"the model has {name}={value!r}"
    rope = text_config.rope_parameters
    if rope.get("rope_type", "default") not in ("default", "yarn"):
        yield f"the model has rope_type={rope['rope_type']!r}"
    if rope.get("mrope_section") and not rope.get("mrope_interleaved"):
        yield "the model's M-RoPE is not interleaved"
    if getattr(text_config, "shared_expert_intermediate_size", 1) <= 0:
        yield "the model has no shared expert"
