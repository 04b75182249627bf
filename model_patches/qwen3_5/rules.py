"""Released names for what `model_patches.sites` and `model_patches.rules.model` hold."""

from collections.abc import Iterator
from typing import Any

from model_patches.rules import model
from model_patches.sites import first_expert_of_rank, gdn_site, model_in_engine, padded_vocabulary

__all__ = [
    "first_expert_of_rank",
    "gdn_site",
    "model_in_engine",
    "model_reasons",
    "padded_vocabulary",
]


def model_reasons(text_config: Any, quantization: str | None = None) -> Iterator[str]:
    """A method of quantization is no reason by itself."""
    return model.model_reasons(text_config)
