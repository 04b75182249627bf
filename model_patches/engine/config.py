"""Checks and amends each engine's config, in the process that makes it."""

from functools import cache, wraps
from typing import Any

from model_patches import log, metrics
from model_patches.dispatch.config import (
    ROPE_NAMES,
    ConfigError,
    require_sound,
    require_split,
    rope_entries,
)
from model_patches.dispatch.model import DRAFTERS, another_architecture, is_served
from model_patches.engine import patches, prompt_graphs
from model_patches.engine.quantization.planning import expert_slices
from model_patches.engine.steady.rules import OUR_WORKER, why_not_our_worker

# vLLM sends the model's config to each worker, and hashes only its fields.
_METRICS_FOLDER = "corex_metrics_folder"


def metrics_folder(config: Any) -> str | None:
    return getattr(config.model_config, _METRICS_FOLDER, None)


def local_ranks(parallel: Any) -> int:
    """Those on this node."""
    return parallel.local_world_size * max(1, parallel.data_parallel_size_local)


def _require_usable_drafter(drafts: Any) -> None:
    is_model = drafts and drafts.method == "draft_model"
    if is_model and drafts.draft_model_config.architecture in DRAFTERS:
        raise ConfigError(
            "vLLM cannot run a Qwen3.5 as a draft model, since it builds only its MTP head",
            "Use the method mtp, or a draft model of another kind",
        )


def _prepare(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    whole, text = model.hf_config, model.hf_text_config
    if isinstance(model.hf_overrides, dict) and "rope_theta" in model.hf_overrides:
        text.rope_parameters["rope_theta"] = model.hf_overrides["rope_theta"]
    _require_usable_drafter(config.speculative_config)
    require_sound(whole.to_dict(), text.to_dict())
    require_split(text.to_dict(), parallel.tensor_parallel_size, expert_slices(parallel))
    # transformers reads the top level and vLLM the text model's. vLLM next unties both, if the
    # checkpoint has a head.
    is_tied = whole.tie_word_embeddings or text.tie_word_embeddings
    whole.tie_word_embeddings = text.tie_word_embeddings = is_tied
    if text.rope_parameters.get("rope_type", "default") == "default":
        # It sizes the table of rotations, which transformers has for any position.
        text.max_position_embeddings = max(text.max_position_embeddings, model.max_model_len)


def _with_rope_in_place(config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """People write them as for a text model or as for an image-text one, whichever they have."""
    nested, is_nested = overrides.get("text_config", {}), config.get_text_config() is not config
    rope = rope_entries(overrides) | rope_entries(nested)
    if not rope or not any(map(is_served, config.architectures or ())):
        return overrides

    def others(level: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in level.items() if k not in (*ROPE_NAMES, "text_config")}

    in_file = config.get_text_config()
    rope = in_file.rope_parameters | rope
    if rope.get("rope_type") == "yarn":  # transformers' default
        rope.setdefault("original_max_position_embeddings", in_file.max_position_embeddings)
    # vLLM has already put the overrides that are plain values at the top level.
    positions = getattr(config, "max_position_embeddings", in_file.max_position_embeddings)
    text = {"max_position_embeddings": positions} | others(nested) | {"rope_parameters": rope}
    return others(overrides) | ({"text_config": text} if is_nested else text)


@cache
def install() -> None:
    override = patches.OVERRIDES.current()

    def override_in_place(config: Any, overrides: dict[str, Any]) -> None:
        override(config, _with_rope_in_place(config, overrides))

    patches.OVERRIDES.install(staticmethod(override_in_place))
    finish = patches.FINISH_CONFIG.current()

    @wraps(finish)
    def finish_with_ours(config: Any) -> None:
        model = config.model_config
        # vLLM makes a config for a draft model too, which says nothing about the target.
        if model is None or model.architecture in DRAFTERS or model.runner_type == "draft":
            finish(config)
        elif not is_served(model.architecture):
            log.refuse_if_required(another_architecture(model.architecture))
            metrics.report_absence()
            finish(config)
        else:
            _prepare(config)
            prompt_graphs.widen(config)
            finish(config)
            if not why_not_our_worker(config):
                config.parallel_config.worker_cls = OUR_WORKER
            if not metrics_folder(config):  # vLLM derives further configs from the first.
                setattr(model, _METRICS_FOLDER, metrics.new_folder())

    patches.FINISH_CONFIG.install(finish_with_ours)
