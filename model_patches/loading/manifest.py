"""The tensors that a model reads, with their shapes before any rank splits them.

A key is a tensor's name without the prefix that its kind of checkpoint gives it:
`layers.3.mlp.gate.weight`, `norm.weight`, `lm_head.weight`, `visual.…` or `mtp.…`.
"""

import re
from collections.abc import Iterator
from typing import Any

from model_patches.quantization.names import layer_types, shape_of
from model_patches.shapes import Shape, small_shapes

_PREFIXES = re.compile(r"(?:(?:model|language_model)\.)*")
_TEXT_MODEL = ("layers", "embed_tokens", "norm")
_PROJECTIONS = {
    "linear_attn": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
}


def key_of(name: str) -> str:
    return _PREFIXES.sub("", name, count=1)


def part_of(key: str) -> str:
    """The unit that a rank holds or does not: one layer, the vision tower, and so on."""
    words = key.split(".")
    return ".".join(words[:2]) if words[0] == "layers" else words[0]


def name_of(key: str, has_vision: bool) -> str | None:
    """As transformers saves it. None for a key that is not the model's."""
    first = key.partition(".")[0]
    if first in _TEXT_MODEL:
        return f"model.language_model.{key}" if has_vision else f"model.{key}"
    return {"visual": f"model.{key}", "lm_head": key, "mtp": key}.get(first)


def _layer(kind: str, text: dict[str, Any]) -> dict[str, Shape]:
    hidden = text["hidden_size"]
    mixer = "linear_attn" if kind == "linear_attention" else "self_attn"
    modules, mlps = [f"{mixer}.{leaf}" for leaf in _PROJECTIONS[mixer]], ["mlp"]
    if "num_experts" in text:
        modules.append("mlp.gate")
        mlps = [f"mlp.experts.{expert}" for expert in range(text["num_experts"])]
        if text["shared_expert_intermediate_size"] > 0:
            modules.append("mlp.shared_expert_gate")
            mlps.insert(0, "mlp.shared_expert")
    modules += [f"{mlp}.{part}_proj" for mlp in mlps for part in ("gate", "up", "down")]
    shapes = {k: v for k, v in small_shapes(text).items() if "_attn" not in k or mixer in k}
    shapes |= {f"{module}.weight": shape_of(module, text) or () for module in modules}
    for part in "qkv" if text.get("qkv_bias") and mixer == "self_attn" else ():
        shapes[f"self_attn.{part}_proj.bias"] = shapes[f"self_attn.{part}_proj.weight"][:1]
    for scale in ("attn", "ffn") if text.get("layer_scale") else ():
        shapes[f"{scale}_layer_scale"] = 1, 1, hidden
    return shapes


def _vision_tower(vision: dict[str, Any]) -> Iterator[tuple[str, Shape]]:
    hidden, width, patch = (vision[f"{name}_size"] for name in ("hidden", "intermediate", "patch"))
    merged = hidden * vision["spatial_merge_size"] ** 2
    pixels = vision["in_channels"], vision["temporal_patch_size"], patch, patch
    with_biases: dict[str, Shape] = {
        "patch_embed.proj": (hidden, *pixels),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (vision["out_hidden_size"], merged),
    }
    block = {
        "norm1": (hidden,),
        "norm2": (hidden,),
        "attn.qkv": (3 * hidden, hidden),
        "attn.proj": (hidden, hidden),
        "mlp.linear_fc1": (width, hidden),
        "mlp.linear_fc2": (hidden, width),
    }
    for index in range(vision["depth"]):
        with_biases |= {f"blocks.{index}.{module}": shape for module, shape in block.items()}
    yield "visual.pos_embed.weight", (vision["num_position_embeddings"], hidden)
    for module, shape in with_biases.items():
        yield f"visual.{module}.weight", shape
        yield f"visual.{module}.bias", shape[:1]


def manifest(text: dict[str, Any], vision: dict[str, Any] | None) -> dict[str, Shape]:
    """With a head, a drafter, and each expert by itself."""
    table: Shape = text["vocab_size"], text["hidden_size"]
    shapes = {"embed_tokens.weight": table, "norm.weight": table[1:], "lm_head.weight": table}
    shapes["mtp.fc.weight"] = shape_of("mtp.fc", text) or ()
    for norm in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
        shapes[f"mtp.{norm}.weight"] = table[1:]
    drafter = ["full_attention"] * (text.get("mtp_num_hidden_layers") or 1)
    for stack, kinds in ("layers", layer_types(text)), ("mtp.layers", drafter):
        layers = {kind: _layer(kind, text) for kind in set(kinds)}
        for index, kind in enumerate(kinds):
            shapes |= {f"{stack}.{index}.{name}": shape for name, shape in layers[kind].items()}
    shapes.update(_vision_tower(vision) if vision else ())
    return shapes
