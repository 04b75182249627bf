"""Holds what vLLM loads against the config. vLLM's own check passes over most layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts

from model_patches.engine.quantization.planning import format_of
from model_patches.engine.rules import OWN_LOADERS
from model_patches.loading.inventory import Inventory
from model_patches.loading.manifest import key_of, name_of, part_of
from model_patches.quantization.stored import CheckpointError
from model_patches.quantization.stream import Tensors

_TABLES = ("embed_tokens.weight", "lm_head.weight")
_ROWS_AT_ONCE = 4096


def inventory_of(config: VllmConfig) -> Inventory | None:
    model = config.model_config
    if model.quantization in OWN_LOADERS:
        return None
    is_image_text = model.architecture.endswith("ForConditionalGeneration")
    vision = model.hf_config.vision_config.to_dict() if is_image_text else None
    quantized = format_of(model) if model.model_arch_config.quantization_config else None
    return Inventory(model.hf_text_config.to_dict(), vision, quantized)


def _derives_its_classifier(config: VllmConfig) -> bool:
    levels = config.model_config.hf_config, config.model_config.hf_text_config
    entries = "classifier_from_token", "method"
    return any(getattr(level, entry, None) for level in levels for entry in entries)


def _row_sums(table: Tensor) -> Tensor:
    return torch.cat([rows.float().sum(1) for rows in table.split(_ROWS_AT_ONCE)]).cpu()


class CheckedLoad:
    """Shapes are checked in every load. Only the one at start-up has to be whole."""

    def __init__(self, config: VllmConfig, is_drafter: bool) -> None:
        self._config, self._is_drafter = config, is_drafter
        self._inventory = inventory_of(config)
        self.is_starting = True

    def __call__(self, model: Any, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The tensors, under the names that `model` knows."""
        if (inventory := self._inventory) is None:
            yield from tensors
            return
        is_tied = self.is_starting and self._config.model_config.hf_text_config.tie_word_embeddings
        classifier = getattr(getattr(model, "score", None), "weight", None)
        if classifier is not None and not _derives_its_classifier(self._config):
            inventory.expect("score.weight", (model.score.output_size, model.score.input_size))
        sums = []
        for name, tensor in tensors:
            key = key_of(name)
            if part_of(key) == "visual" and not inventory.has_vision:
                continue
            # The others are dropped, so a drafter that nobody runs may have any shape.
            if (part_of(key) == "mtp") == self._is_drafter:
                inventory.add(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
                sums += [_row_sums(tensor)] if is_tied and key in _TABLES else []
            yield name_of(key, inventory.has_vision) or name, tensor
        if len(sums) == len(_TABLES) and not torch.allclose(sums[0], sums[1], rtol=1e-4, atol=1e-4):
            raise CheckpointError(
                "lm_head.weight differs from the embeddings, but the config ties them. Set "
                "tie_word_embeddings to false, in text_config too if there is one"
            )
        if self.is_starting:
            inventory.require_whole(self._parts_of(model), self._experts_read(model))

    def _parts_of(self, model: torch.nn.Module) -> set[str]:
        if self._is_drafter:
            return {"mtp"}  # It shares the target's embeddings and head.
        return {part_of(key_of(name)) for name, _ in model.named_parameters()}

    def _experts_read(self, model: Any) -> set[int] | None:
        """None for all. With its filter, vLLM does not read the other ranks' experts."""
        parallel = self._config.parallel_config
        if not (parallel.enable_expert_parallel and parallel.enable_ep_weight_filter):
            return None
        layer = next((m for m in model.modules() if isinstance(m, RoutedExperts)), None)
        if layer is None or layer.expert_map is None:
            return None
        # Balanced experts are placed by a table of their own.
        return (
            set() if parallel.enable_eplb else set(layer.expert_map.ge(0).nonzero()[:, 0].tolist())
        )
