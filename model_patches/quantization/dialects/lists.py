"""Looks a module up in a config's lists."""

from collections.abc import Callable
from typing import Any

from model_patches.quantization import names


def flat(entries: Any) -> list[str]:
    if not isinstance(entries, list | tuple):
        return [str(entries)] if entries else []
    return [name for entry in entries for name in flat(entry)]


def is_listed(key: str, matches: Callable[[str], object]) -> bool:
    """A list may name a module as the checkpoint does, or name the one of vLLM's that holds it.

    What names one part of a stack says nothing of the others: `.*v_proj` also matches `qkv_proj`.
    """

    def is_named(module: str) -> bool:
        return any(map(matches, names.spellings(module)))

    owner = names.owner_of(key)
    return is_named(key) or (is_named(owner) and not any(map(is_named, names.parts_of(owner))))


def has_substring(key: str, entries: list[str]) -> bool:
    return is_listed(key, lambda name: any(entry in name for entry in entries))
