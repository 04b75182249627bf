"""`quant_method: gptq`."""

import re
from typing import Any

from model_patches.quantization import names
from model_patches.quantization.dialects.lists import flat, has_substring, is_listed
from model_patches.quantization.dialects.schemes import four_bits, read_scheme, require
from model_patches.quantization.formats import Format, Scheme


class Gptq(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        self.default, self._has_head = self._scheme(section), section.get("lm_head")
        self._rules = [
            (re.compile(pattern[2:]), None)
            if pattern.startswith("-:")
            else (re.compile(pattern.removeprefix("+:")), self._scheme(section | changes))
            for pattern, changes in (section.get("dynamic") or {}).items()
        ]
        self._only = flat(section.get("modules_in_block_to_quantize"))
        self._lists_experts = any("experts" in entry.split(".") for entry in self._only)

    @staticmethod
    def _scheme(entries: dict[str, Any]) -> Scheme:
        def read() -> Scheme:
            layout = str(entries.get("checkpoint_format") or entries.get("format") or "gptq")
            require(layout.lower() in ("gptq", "gptq_v2"), f"the {layout} packing")
            require(entries.get("pack_dtype", "int32") == "int32", "words other than int32")
            # With static groups the columns are stored in their own order.
            require(not entries.get("desc_act") or entries.get("static_groups"), "act-order")
            sizes = entries.get("bits"), entries.get("group_size")
            return four_bits(layout.lower(), *sizes, entries.get("sym", True))

        return read_scheme("gptq", read)

    def scheme_of(self, key: str) -> Scheme | None:
        if key == names.HEAD:
            is_plain = not self._has_head
        else:
            # vLLM takes a list that names no expert to be about the other modules alone.
            is_listable = self._only and (self._lists_experts or ".experts" not in key)
            is_plain = bool(is_listable) and not has_substring(key, self._only)
        matches = (scheme for rule, scheme in self._rules if is_listed(key, rule.match))
        return None if is_plain else next(matches, self.default)
