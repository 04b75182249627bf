"""Random Qwen3.5 checkpoints for the demo, the benchmark and the tests.

The writers load on first use, so that listing the sizes does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from model_patches.checkpoints.sizes import SIZES, text_config

if TYPE_CHECKING:
    from model_patches.checkpoints.writer import write_config, write_random_checkpoint

__all__ = ["SIZES", "text_config", "write_config", "write_random_checkpoint"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("model_patches.checkpoints.writer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
