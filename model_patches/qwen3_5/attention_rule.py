"""A released name for what `model_patches.rules.attention` holds."""

from model_patches.rules.attention import why_engine_attends

__all__ = ["why_engine_attends"]
