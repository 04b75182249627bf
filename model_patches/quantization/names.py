"""The text model's projections: their names in checkpoints and in vLLM, and their shapes.

A module's key is its name without the model's prefix: `layers.3.self_attn.q_proj`, or for the
drafter `mtp.layers.0.self_attn.q_proj` and `mtp.fc`; or `lm_head` or `embed_tokens`.
"""

import re
from typing import Any

# vLLM stacks the rows of these into one matrix.
STACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
HEAD, EMBEDDINGS = "lm_head", "embed_tokens"
SPLIT_BY_COLUMNS = ("o_proj", "out_proj", "down_proj")
GDN_GATES = ("in_proj_ba", *STACKED["in_proj_ba"])
_STACK_OF = {part: stack for stack, parts in STACKED.items() for part in parts}
_KEY = re.compile(r"(?:^|\.)((?:mtp\.)?layers\.\d+\..+|mtp\.fc|lm_head|embed_tokens)$")
_STACKED_EXPERTS = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(_\w+)?")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


def split_name(tensor: str) -> tuple[str, str]:
    """A tensor's module, and its name there. Stacked experts are named as if they were a module."""
    if stacked := _STACKED_EXPERTS.fullmatch(tensor):
        suffix = stacked[2] or ""
        is_whole_name = suffix.startswith(("_weight", "_input"))
        return stacked[1], suffix[1:] if is_whole_name else f"weight{suffix}"
    module, _, leaf = tensor.rpartition(".")
    return module, leaf


def key_of(module: str) -> str | None:
    """None outside the text model's layers, head and embeddings."""
    found = _KEY.search(module)
    return found[1] if found else None


def layer_of(key: str) -> str:
    """`layers.3`, or `mtp` for every part of the drafter."""
    return "mtp" if key.startswith("mtp.") else ".".join(key.split(".")[:2])


def within_layer(key: str) -> str:
    return key.split(".", 2)[-1]


def is_held_plain(key: str) -> bool:
    """The router, the shared expert's gate or the embeddings, whatever the checkpoint stores."""
    return key.endswith((".gate", ".shared_expert_gate", EMBEDDINGS))


def layer_types(text: dict[str, Any]) -> list[str]:
    return text.get("layer_types") or [
        "linear_attention" if (n + 1) % text["full_attention_interval"] else "full_attention"
        for n in range(text["num_hidden_layers"])
    ]


def modules_of(kind: str, text: dict[str, Any]) -> list[str]:
    """vLLM's modules in a layer of this kind that may hold quantized weights."""
    mixer = ["self_attn.qkv_proj", "self_attn.o_proj"]
    if kind == "linear_attention":
        mixer = [f"linear_attn.{name}" for name in ("in_proj_qkvz", "in_proj_ba", "out_proj")]
    experts, mlp = (["mlp.experts"], "mlp.shared_expert") if "num_experts" in text else ([], "mlp")
    return [*mixer, *experts, f"{mlp}.gate_up_proj", f"{mlp}.down_proj"]


def spellings(key: str) -> list[str]:
    """Its full names in a text checkpoint, in an image-text one, and in vLLM."""
    if key == HEAD:
        return [key, f"language_model.{key}"]
    return [key] if key.startswith("mtp.") else [prefix + key for prefix in _PREFIXES]


def owner_of(key: str) -> str:
    """The module of vLLM's model that holds a checkpoint's module."""
    if ".experts" in key:
        return key.partition(".experts")[0] + ".experts"
    parent, dot, leaf = key.rpartition(".")
    return parent + dot + _STACK_OF.get(leaf, leaf)


def partner_of(owner: str) -> str | None:
    """The larger module that one op multiplies beside this one."""
    if ".shared_expert." in owner:
        return owner.partition(".shared_expert.")[0] + ".experts"
    return owner.removesuffix("ba") + "qkvz" if owner.endswith("in_proj_ba") else None


def parts_of(owner: str) -> list[str]:
    """The checkpoint's modules in one of vLLM's. The first expert stands for all."""
    parent, dot, leaf = owner.rpartition(".")
    if leaf == "experts":
        return [f"{owner}.0.{part}_proj" for part in ("gate", "up", "down")]
    return [parent + dot + part for part in STACKED.get(leaf, (leaf,))]


def shape_of(key: str, text: dict[str, Any]) -> tuple[int, int] | None:
    """The outputs and inputs of a projection before ranks split it, or None for another module."""
    hidden, (parent, _, leaf) = text["hidden_size"], key.rpartition(".")
    if leaf in STACKED:
        parts = [shape_of(f"{parent}.{part}", text) for part in STACKED[leaf]]
        return sum(shape[0] for shape in parts if shape), hidden
    if leaf in ("gate_proj", "up_proj", "down_proj"):
        kind = "moe_" if ".experts" in key else "shared_expert_" if "shared_expert" in key else ""
        width = text[f"{kind}intermediate_size"]
        return (hidden, width) if leaf == "down_proj" else (width, hidden)
    queries, keys = (text[f"num_{n}_heads"] * text["head_dim"] for n in ("attention", "key_value"))
    gdn_keys, values = (
        text[f"linear_num_{kind}_heads"] * text[f"linear_{kind}_head_dim"]
        for kind in ("key", "value")
    )
    return {
        "q_proj": ((2 if text.get("attn_output_gate", True) else 1) * queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
        "in_proj_qkv": (2 * gdn_keys + values, hidden),
        "in_proj_z": (values, hidden),
        "in_proj_b": (text["linear_num_value_heads"], hidden),
        "in_proj_a": (text["linear_num_value_heads"], hidden),
        "out_proj": (hidden, values),
        "gate": (text.get("num_experts", 0), hidden),
        "shared_expert_gate": (1, hidden),
        "fc": (hidden, 2 * hidden),
        HEAD: (text["vocab_size"], hidden),
        EMBEDDINGS: (text["vocab_size"], hidden),
    }.get(leaf)
