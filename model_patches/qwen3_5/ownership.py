"""A released name for what `model_patches.rules.engine` holds."""

from model_patches.rules.engine import reasons_to_stay_stock

__all__ = ["reasons_to_stay_stock"]
