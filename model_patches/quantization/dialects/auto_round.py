"""`quant_method: auto-round`, which packs as GPTQ or AWQ does."""

import re
from typing import Any

from model_patches.quantization import names
from model_patches.quantization.dialects.lists import flat, is_listed
from model_patches.quantization.dialects.schemes import four_bits, read_scheme, require
from model_patches.quantization.formats import Format, Scheme

# These are looked up, since a config may have one for each expert.
_WHOLE_NAME = re.compile(r"[\w.]*(_proj\w*|gate|experts|fc|lm_head)")


class AutoRound(Format):
    _LAYOUTS = (
        ("auto_round:auto_gptq", "gptq"),
        ("auto_round:gptqmodel", "gptq_v2"),
        ("auto_round", "gptq_v2"),
        ("auto_round:auto_awq", "awq"),
    )

    def __init__(self, section: dict[str, Any]) -> None:
        self.default = self._scheme(section)
        blocks = flat(section.get("block_name_to_quantize") or section.get("to_quant_block_names"))
        self._blocks = tuple(block.strip() for entry in blocks for block in entry.split(","))
        self._named: dict[str, Scheme | None] = {}
        self._rules = []
        for name, changes in (section.get("extra_config") or {}).items():
            if _WHOLE_NAME.fullmatch(name) and (key := names.key_of(name)):
                self._named[key] = self._scheme(section | changes)
            else:  # A pattern, or any part of a name.
                self._rules.append((re.compile(name), self._scheme(section | changes)))

    @classmethod
    def _scheme(cls, entries: dict[str, Any]) -> Scheme | None:
        def read() -> Scheme:
            packing = entries.get("packing_format", "auto_round:auto_gptq")
            layout, kind = dict(cls._LAYOUTS).get(packing, ""), entries.get("data_type", "int")
            require(layout, f"the {packing} packing")
            require(kind == "int", f"{kind} values")
            require((entries.get("act_bits") or 16) >= 16, "quantized activations")
            return four_bits(layout, entries["bits"], entries["group_size"], entries["sym"])

        return None if entries["bits"] >= 16 else read_scheme("auto-round", read)

    def scheme_of(self, key: str) -> Scheme | None:
        for name in key, names.owner_of(key):
            if name in self._named:
                return self._named[name]
        is_covered = key != names.HEAD and (
            not self._blocks or any(name.startswith(self._blocks) for name in names.spellings(key))
        )
        matches = (scheme for rule, scheme in self._rules if is_listed(key, rule.search))
        return next(matches, self.default if is_covered else None)
