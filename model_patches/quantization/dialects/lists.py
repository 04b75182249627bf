"""Looks a module up in a config's lists."""

from collections.abc import Iterable
from typing import Any

from model_patches.quantization import names


def flat(entries: Any) -> list[str]:
    if not isinstance(entries, list | tuple):
        return [str(entries)] if entries else []
    return [name for entry in entries for name in flat(entry)]


def every_name(key: str) -> list[str]:
    """A list may name a module as the checkpoint does, or name the one of vLLM's that holds it."""
    return names.spellings(key) + names.spellings(names.owner_of(key))


def has_substring(key: str, entries: Iterable[str]) -> bool:
    text = " ".join(every_name(key))
    return any(entry in text for entry in entries)
