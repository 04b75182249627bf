"""NVIDIA's ModelOpt, from `config.json` or from its own file."""

import fnmatch
import re
from typing import Any

from corex_ops.formats import nvfp4
from model_patches.quantization import names
from model_patches.quantization.dialects.lists import flat, is_listed
from model_patches.quantization.dialects.schemes import (
    block_fp8,
    nvfp4_scheme,
    read_scheme,
    require,
)
from model_patches.quantization.formats import BLOCK, Format, Scheme

_FP8_LAYOUTS = {
    "FP8": "fp8_tensor",
    "W8A16_FP8": "fp8_tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_rows",
}


class ModelOpt(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        entries = section.get("quantization", section)  # The first is its own file's form.
        listed = flat([entries.get("exclude_modules"), entries.get("ignore")])
        # Older releases name a module by its last words, and use no wildcard.
        globs = (glob for entry in listed for glob in (entry, f"*.{entry}"))
        self._plain = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
        is_mixed = algorithm_of(entries) == "MIXED_PRECISION"
        self.default = None if is_mixed else read_scheme("modelopt", self._scheme, entries)
        self._named = {
            names.key_of(name) or name: read_scheme("modelopt", self._scheme, own)
            for name, own in (entries["quantized_layers"] if is_mixed else {}).items()
        }

    @staticmethod
    def _scheme(entries: dict[str, Any]) -> Scheme:
        algorithm = algorithm_of(entries)
        groups = list((entries.get("config_groups") or {}).values())
        weights = groups[0]["weights"] if groups else entries
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            # Older releases say NVFP4 also where only the weights are quantized.
            has_inputs = not groups or any(group.get("input_activations") for group in groups)
            size = weights.get("group_size") or nvfp4.BLOCK
            return nvfp4_scheme(size, algorithm == "NVFP4" and has_inputs)
        if algorithm == "FP8_PB_WO":
            square = [weights.get("group_size") or BLOCK] * 2
            return block_fp8(weights.get("block_structure") or square)
        require(algorithm in _FP8_LAYOUTS, algorithm)
        return Scheme(_FP8_LAYOUTS[algorithm])

    def scheme_of(self, key: str) -> Scheme | None:
        if is_listed(key, self._plain.match):
            return None
        return self._named.get(key) or self._named.get(names.owner_of(key), self.default)


def algorithm_of(entries: dict[str, Any]) -> str:
    return str(entries.get("quant_algo")).upper()
