"""The tensors that a model reads, with their shapes before any rank splits them.

A key is a tensor's name without the prefix that its kind of checkpoint gives it:
`layers.3.mlp.gate.weight`, `norm.weight`, `lm_head.weight`, `visual.…` or `mtp.…`.
"""

import re
from collections.abc import Iterator
from typing import Any

from model_patches.quantization.names import layer_types, shape_of

Shape = tuple[int, ...]
Entries = Iterator[tuple[str, Shape]]

_PREFIXES = re.compile(r"(?:(?:model|language_model)\.)*")
_TEXT_MODEL = ("layers", "embed_tokens", "norm")
_MLP = ("gate_proj", "up_proj", "down_proj")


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


def _matrices(parent: str, leaves: tuple[str, ...], text: dict[str, Any]) -> Entries:
    for leaf in leaves:
        shape = shape_of(f"{parent}.{leaf}", text)
        assert shape
        yield f"{parent}.{leaf}.weight", shape


def _gdn(mixer: str, text: dict[str, Any]) -> Entries:
    inputs = tuple(f"in_proj_{part}" for part in ("qkv", "z", "b", "a"))
    matrices = dict(_matrices(mixer, (*inputs, "out_proj"), text))
    yield from matrices.items()
    channels, _ = matrices[f"{mixer}.in_proj_qkv.weight"]
    yield f"{mixer}.conv1d.weight", (channels, 1, text["linear_conv_kernel_dim"])
    yield f"{mixer}.norm.weight", (text["linear_value_head_dim"],)
    for leaf in "A_log", "dt_bias":
        yield f"{mixer}.{leaf}", (text["linear_num_value_heads"],)


def _attention(mixer: str, text: dict[str, Any]) -> Entries:
    yield from _matrices(mixer, ("o_proj",), text)
    for key, shape in _matrices(mixer, ("q_proj", "k_proj", "v_proj"), text):
        yield key, shape
        if text.get("qkv_bias"):
            yield key.removesuffix("weight") + "bias", shape[:1]
    for norm in "q_norm", "k_norm":
        yield f"{mixer}.{norm}.weight", (text["head_dim"],)


def _mlp(mlp: str, text: dict[str, Any]) -> Entries:
    if "num_experts" not in text:
        yield from _matrices(mlp, _MLP, text)
        return
    yield from _matrices(mlp, ("gate",), text)
    if text["shared_expert_intermediate_size"] > 0:
        yield from _matrices(mlp, ("shared_expert_gate",), text)
        yield from _matrices(f"{mlp}.shared_expert", _MLP, text)
    for expert in range(text["num_experts"]):
        yield from _matrices(f"{mlp}.experts.{expert}", _MLP, text)


def _layer(layer: str, kind: str, text: dict[str, Any]) -> Entries:
    for norm in "input_layernorm", "post_attention_layernorm":
        yield f"{layer}.{norm}.weight", (text["hidden_size"],)
    for scale in ("attn", "ffn") if text.get("layer_scale") else ():
        yield f"{layer}.{scale}_layer_scale", (1, 1, text["hidden_size"])
    if kind == "linear_attention":
        yield from _gdn(f"{layer}.linear_attn", text)
    else:
        yield from _attention(f"{layer}.self_attn", text)
    yield from _mlp(f"{layer}.mlp", text)


def _drafter(text: dict[str, Any]) -> Entries:
    yield from _matrices("mtp", ("fc",), text)
    for norm in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
        yield f"mtp.{norm}.weight", (text["hidden_size"],)
    for index in range(text.get("mtp_num_hidden_layers") or 1):
        yield from _layer(f"mtp.layers.{index}", "full_attention", text)


def _vision_tower(vision: dict[str, Any]) -> Entries:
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
    table = text["vocab_size"], text["hidden_size"]
    shapes = {"embed_tokens.weight": table, "norm.weight": table[1:], "lm_head.weight": table}
    for index, kind in enumerate(layer_types(text)):
        shapes.update(_layer(f"layers.{index}", kind, text))
    shapes.update(_drafter(text))
    shapes.update(_vision_tower(vision) if vision else ())
    return shapes
