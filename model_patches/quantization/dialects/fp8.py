"""`quant_method: fp8`, and `--quantization fp8` on a plain checkpoint."""

from typing import Any

from model_patches.quantization import names
from model_patches.quantization.dialects.lists import flat, is_listed
from model_patches.quantization.dialects.schemes import block_fp8, read_scheme, require
from model_patches.quantization.formats import Format, Scheme


class Fp8(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        experts = section.get("store_dtype") or section.get("expert_dtype") or "fp8"
        require(experts == "fp8", f"{experts} experts")
        require(section.get("fmt", "e4m3") == "e4m3", f"{section.get('fmt')} values")
        block = section.get("weight_block_size")
        self.default = read_scheme("fp8", block_fp8, block) if block else Scheme("fp8_tensor")
        listed = [section.get("ignored_layers"), section.get("modules_to_not_convert"), names.HEAD]
        self._plain = [f".{entry}." for entry in flat(listed)]

    def scheme_of(self, key: str) -> Scheme | None:
        is_plain = is_listed(key, lambda name: any(entry in f".{name}." for entry in self._plain))
        return None if is_plain else self.default


class Fp8AtLoad(Format):
    is_in_files = False

    def __init__(self, _: dict[str, Any]) -> None:
        self.default = None

    def scheme_of(self, key: str) -> Scheme | None:
        is_plain = key == names.HEAD or names.is_held_plain(key) or key.endswith(names.GDN_GATES)
        return None if is_plain else Scheme("fp8_at_load")
