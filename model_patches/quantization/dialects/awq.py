"""`quant_method: awq`."""

from typing import Any

from model_patches.quantization import names
from model_patches.quantization.dialects.lists import flat, has_substring
from model_patches.quantization.dialects.schemes import four_bits, read_scheme, require
from model_patches.quantization.formats import Format, Scheme


class Awq(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        self.default = read_scheme("awq", self._scheme, section)
        self._plain = flat(section.get("modules_to_not_convert"))
        self._plain += [] if section.get("lm_head") else [names.HEAD]

    @staticmethod
    def _scheme(section: dict[str, Any]) -> Scheme:
        packing = str(section.get("version") or section.get("format") or "gemm").lower()
        require(packing == "gemm", f"the {packing} packing")
        bits = section.get("bits", section.get("w_bit"))
        group = section.get("group_size", section.get("q_group_size"))
        return four_bits("awq", bits, group, not section.get("zero_point", True))

    def scheme_of(self, key: str) -> Scheme | None:
        return None if has_substring(key, self._plain) else self.default
