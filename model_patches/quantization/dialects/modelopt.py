"""NVIDIA's ModelOpt, from `config.json` or from its own file."""

import fnmatch
import re
from typing import Any

from corex_ops.formats import nvfp4
from model_patches.quantization import names
from model_patches.quantization.dialects.lists import every_name, flat
from model_patches.quantization.dialects.schemes import (
    nvfp4_scheme,
    read_scheme,
    require,
)
from model_patches.quantization.formats import Format, Scheme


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
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            groups = (entries.get("config_groups") or {"": {"weights": entries}}).values()
            size = next(iter(groups))["weights"].get("group_size") or nvfp4.BLOCK
            return nvfp4_scheme(size, algorithm == "NVFP4")
        require(algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), algorithm)
        return Scheme("fp8_tensor" if algorithm == "FP8" else "fp8_rows")

    def scheme_of(self, key: str) -> Scheme | None:
        if any(map(self._plain.match, every_name(key))):
            return None
        return self._named.get(key) or self._named.get(names.owner_of(key), self.default)


def algorithm_of(entries: dict[str, Any]) -> str:
    return str(entries.get("quant_algo")).upper()
