"""The faults of a model's config that stop an engine. It and the commands all ask here."""

import json
from typing import Any

RESTORE = "Correct it, or fetch the checkpoint's config.json again"
HEADS = "num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"
ROPE_NAMES = "rope_scaling", "rope_parameters"
_VOCABULARY_PADDING = 64
# transformers and vLLM read these differently. Each has its default, and the difference.
_AMBIGUOUS = {
    "attention_bias": (False, "vLLM's Qwen3.5 has no such biases, and would drop them"),
    "norm_topk_prob": (True, "transformers' Qwen3.5 ignores that, and vLLM's does not"),
}


class ConfigError(ValueError):
    """The arguments are the problem and its remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


def padded_vocabulary(text: dict[str, Any]) -> int:
    return -(-text["vocab_size"] // _VOCABULARY_PADDING) * _VOCABULARY_PADDING


def require_sound(whole: dict[str, Any], text: dict[str, Any]) -> None:
    """`text` is the language model's part of `whole`, or all of it."""
    for heads, group in (
        ("num_attention_heads", "num_key_value_heads"),
        ("linear_num_value_heads", "linear_num_key_heads"),
    ):
        if text[heads] % text[group]:
            problem = f"{heads} is {text[heads]}; expected a multiple of {group}, {text[group]}"
            raise ConfigError(problem, RESTORE)
    if "num_experts" in text and (top_k := text["num_experts_per_tok"]) > text["num_experts"]:
        problem = f"num_experts_per_tok is {top_k}, but num_experts is {text['num_experts']}"
        raise ConfigError(problem, RESTORE)
    for name, (default, difference) in _AMBIGUOUS.items():
        is_read = name != "norm_topk_prob" or "num_experts" in text
        if is_read and bool(text.get(name, default)) != default:
            raise ConfigError(
                f"the model has {name}={text[name]!r}, but {difference}",
                f"If the entry is a mistake, set it to {json.dumps(default)}",
            )
    if "text_config" in whole:
        _require_rope_in_text_config(whole, text["rope_parameters"])


def rope_entries(level: dict[str, Any]) -> dict[str, Any]:
    """The rope_parameters that one level of a config gives, in any of their spellings."""
    entries = {"rope_theta": level["rope_theta"]} if level.get("rope_theta") else {}
    for name in ROPE_NAMES:
        if isinstance(level.get(name), dict):
            entries |= {key: value for key, value in level[name].items() if value is not None}
    if "type" in entries:
        entries.setdefault("rope_type", entries.pop("type"))
    return entries


def _require_rope_in_text_config(whole: dict[str, Any], in_effect: dict[str, Any]) -> None:
    ignored = rope_entries(whole)
    if any(in_effect.get(name) != value for name, value in ignored.items()):
        spelling = json.dumps({"text_config": {"rope_parameters": in_effect | ignored}})
        raise ConfigError(
            "rope_parameters at the top level of an image-text config have no effect",
            f"Give them to the text model: --hf-overrides '{spelling}'",
        )


def _why_not_split(text: dict[str, Any], ranks: int, expert_slices: int) -> list[str]:
    """Each size that `ranks` cannot share."""
    parts = dict.fromkeys(HEADS, ranks)
    if "num_experts" in text:
        parts |= {"moe_intermediate_size": expert_slices, "shared_expert_intermediate_size": ranks}
    else:
        parts["intermediate_size"] = ranks
    causes = [f"{name} is {text[name]}" for name, count in parts.items() if text[name] % count]
    # With more ranks than KV heads, several ranks hold the same one.
    kv_heads = text["num_key_value_heads"]
    if kv_heads % ranks and ranks % kv_heads:
        causes.append(f"num_key_value_heads is {kv_heads}")
    if padded_vocabulary(text) % ranks:
        causes.append(f"the padded vocabulary is {padded_vocabulary(text)}")
    if ranks > text.get("num_experts", ranks):
        causes.append(f"num_experts is only {text['num_experts']}")
    return causes


def require_split(text: dict[str, Any], ranks: int, expert_slices: int | None = None) -> None:
    """Each routed expert is cut into `expert_slices`, by default one for each of the `ranks`."""
    if causes := _why_not_split(text, ranks, expert_slices or ranks):
        possible = range(1, text["num_attention_heads"] + 1)
        working = ", ".join(str(n) for n in possible if not _why_not_split(text, n, n))
        raise ConfigError(
            f"--tp {ranks} does not divide this model: {'; '.join(causes)}", f"Use one of {working}"
        )
