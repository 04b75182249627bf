"""Random DFlash and EAGLE-3 drafters for a Qwen3.5 model, as vLLM loads them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from model_patches.checkpoints.tokenizer import END_OF_TEXT, SPECIAL_IDS
from model_patches.checkpoints.weights import draw
from model_patches.checkpoints.writer import all_or_nothing, write_json, write_shards

Config = dict[str, Any]
_OF_TARGET = "vocab_size", "hidden_size", "max_position_embeddings", "rms_norm_eps"
_MOST_DRAFT_WORDS = 32000
# All of DFlash's drafts start from one embedding. Sharp attention makes them differ, as real ones
# do. Equal drafts would choose the same experts, and flatter a time.
_QUERY_GAIN = 6


def _spread(count: int, first: int, last: int) -> list[int]:
    return sorted({first + max(0, last - first) * i // (count - 1) for i in range(count)})


def _dflash(target: Config) -> Config:
    """In proportion to z-lab/Qwen3.6-35B-A3B-DFlash, whose size it has for 35B-A3B.

    That is 8 layers with 32 and 4 heads of 128 and an MLP of 6144, which read the target's layers
    1, 10, 19, 28 and 37. The figures are from other engines' notes on that checkpoint, and add up
    to the 905 MiB that those give for it.
    """
    layers = target["num_hidden_layers"]
    read = _spread(5, 1, layers - 3)
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": max(1, layers // 5),
        "block_size": 16,
        "dflash_config": {"mask_token_id": SPECIAL_IDS[END_OF_TEXT], "target_layer_ids": read},
    }


def _eagle3(target: Config) -> Config:
    """One layer, with an LM head of its own for a part of the vocabulary."""
    read = _spread(3, 2, target["num_hidden_layers"] - 3)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": min(_MOST_DRAFT_WORDS, target["vocab_size"] // 2),
        "eagle_aux_hidden_state_layer_ids": read,
    }


def drafter_config(method: str, target: Config, **overrides: Any) -> Config:
    """`target` is a flat text config, as from `text_config`."""
    kinds = {"dflash": _dflash, "eagle3": _eagle3}
    if method not in kinds:
        raise ValueError(f"there is no random {method!r} drafter; choose {' or '.join(kinds)}")
    config: Config = {name: target[name] for name in _OF_TARGET} | {
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "intermediate_size": 3 * target["hidden_size"],
        "head_dim": target["head_dim"] // 2,
        "num_attention_heads": 2 * target["num_attention_heads"],
        "num_key_value_heads": 2 * target["num_key_value_heads"],
        "rope_theta": target["rope_parameters"]["rope_theta"],
        "tie_word_embeddings": False,
    }
    config |= kinds[method](target) | overrides
    if method == "eagle3":
        config["num_aux_hidden_states"] = len(config["eagle_aux_hidden_state_layer_ids"])
    return config


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, width, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    whole: dict[str, tuple[int, ...]] = {"norm": (hidden,)}
    layer: dict[str, tuple[int, ...]]
    if "dflash_config" in config:
        read, inputs = len(config["dflash_config"]["target_layer_ids"]), hidden
        whole["hidden_norm"] = (hidden,)
        layer = {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    else:  # Its attention takes a token's embedding beside the hidden state.
        read, inputs = config["num_aux_hidden_states"], 2 * hidden
        whole["lm_head"] = (config["draft_vocab_size"], hidden)
        layer = {"hidden_norm": (hidden,)}
    layer |= {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_proj": (keys, inputs) for name in "kv"}
    layer |= {"self_attn.q_proj": (queries, inputs), "self_attn.o_proj": (hidden, queries)}
    layer |= {f"mlp.{name}_proj": (width, hidden) for name in ("gate", "up")}
    layer["mlp.down_proj"] = (hidden, width)
    for index in range(config["num_hidden_layers"]):
        whole |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return whole | {"fc": (hidden, read * hidden)}


def _tensors(config: Config, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    for module, shape in _shapes(config).items():
        values = draw(f"{module}.weight", torch.Size(shape), generator)
        if len(shape) == 1:  # These norms scale by w, and not by 1 + w.
            values = (1 + values) * (_QUERY_GAIN if module.endswith("q_norm") else 1)
        yield f"{module}.weight", values.bfloat16()
    if words := config.get("draft_vocab_size"):
        yield "d2t", torch.arange(words)  # What to add to a draft's id for the target's.


def write_random_drafter(folder: str | os.PathLike[str], config: Config, *, seed: int = 0) -> Path:
    """Write the drafter of a `drafter_config` in bf16, to a new or empty folder, and return that.

    It uses the target's tokenizer and embedding, and DFlash also the target's LM head.
    """
    with all_or_nothing(folder) as path:
        write_json(path / "config.json", config)
        write_shards(path, _tensors(config, seed))
    return path
