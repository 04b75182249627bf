"""Reads a `quantization_config`: which modules it covers, and whether our kernels take each.

This is the one rule for the engine, the CPU platform and `doctor`.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any

from corex_ops.formats import nvfp4
from model_patches.quantization import names
from model_patches.quantization.formats import BLOCK, GROUPS, Format, Scheme, Unread

FP8_AT_LOAD = {"quant_method": "fp8 at load"}  # stands for `--quantization fp8`
MODELOPT_FILE = "hf_quant_config.json"


class _Lacked(ValueError):
    """Names a variant that our kernels lack."""


def _require(condition: object, variant: str) -> None:
    if not condition:
        raise _Lacked(variant)


def _read(method: str, reader: Callable[..., Scheme], *entries: Any) -> Scheme:
    try:
        return reader(*entries)
    except _Lacked as variant:
        return Scheme("", lacked=f"our kernels lack {method} with {variant}")


def _four_bits(layout: str, bits: Any, group: Any, symmetric: Any) -> Scheme:
    _require(bits == 4, f"{bits}-bit weights")
    _require(group not in (-1, None), "a scale for each channel")
    _require(group in GROUPS, f"groups of {group}")
    return Scheme(layout, group, bool(symmetric))


def _block_fp8(block: Any) -> Scheme:
    _require(block in ([BLOCK, BLOCK], (BLOCK, BLOCK), "128x128"), f"blocks of {block}")
    return Scheme("fp8")


def _nvfp4(group: Any, has_fp4_inputs: bool) -> Scheme:
    _require(group == nvfp4.BLOCK, f"4-bit floats in groups of {group}")
    return Scheme("nvfp4", nvfp4.BLOCK, has_fp4_inputs=has_fp4_inputs)


def _flat(entries: Any) -> list[str]:
    if not isinstance(entries, list | tuple):
        return [str(entries)] if entries else []
    return [name for entry in entries for name in _flat(entry)]


def _every_name(key: str) -> list[str]:
    """A list may name a module as the checkpoint does, or name the one of vLLM's that holds it."""
    return names.spellings(key) + names.spellings(names.owner_of(key))


def _has_substring(key: str, entries: Iterable[str]) -> bool:
    text = " ".join(_every_name(key))
    return any(entry in text for entry in entries)


class _Fp8(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        experts = section.get("store_dtype") or section.get("expert_dtype") or "fp8"
        _require(experts == "fp8", f"{experts} experts")
        _require(section.get("fmt", "e4m3") == "e4m3", f"{section.get('fmt')} values")
        block = section.get("weight_block_size")
        self.default = _read("fp8", _block_fp8, block) if block else Scheme("fp8_tensor")
        listed = [section.get("ignored_layers"), section.get("modules_to_not_convert"), names.HEAD]
        self._plain = [f".{entry}." for entry in _flat(listed)]

    def scheme_of(self, key: str) -> Scheme | None:
        text = " ".join(f".{name}." for name in _every_name(key))
        return None if any(entry in text for entry in self._plain) else self.default


class _Fp8AtLoad(Format):
    is_in_files = False

    def __init__(self, _: dict[str, Any]) -> None:
        self.default = None

    def scheme_of(self, key: str) -> Scheme | None:
        is_plain = key == names.HEAD or names.is_gate(key) or key.endswith(names.GDN_GATES)
        return None if is_plain else Scheme("fp8_at_load")


class _Awq(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        self.default = _read("awq", self._scheme, section)
        self._plain = _flat(section.get("modules_to_not_convert"))
        self._plain += [] if section.get("lm_head") else [names.HEAD]

    @staticmethod
    def _scheme(section: dict[str, Any]) -> Scheme:
        packing = str(section.get("version") or section.get("format") or "gemm").lower()
        _require(packing == "gemm", f"the {packing} packing")
        bits = section.get("bits", section.get("w_bit"))
        group = section.get("group_size", section.get("q_group_size"))
        return _four_bits("awq", bits, group, not section.get("zero_point", True))

    def scheme_of(self, key: str) -> Scheme | None:
        return None if _has_substring(key, self._plain) else self.default


class _Gptq(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        self.default, self._has_head = self._scheme(section), section.get("lm_head")
        self._rules = [
            (re.compile(pattern[2:]), None)
            if pattern.startswith("-:")
            else (re.compile(pattern.removeprefix("+:")), self._scheme(section | changes))
            for pattern, changes in (section.get("dynamic") or {}).items()
        ]
        self._only = _flat(section.get("modules_in_block_to_quantize"))
        self._lists_experts = any("experts" in entry.split(".") for entry in self._only)

    @staticmethod
    def _scheme(entries: dict[str, Any]) -> Scheme:
        def read() -> Scheme:
            layout = str(entries.get("checkpoint_format") or entries.get("format") or "gptq")
            _require(layout.lower() in ("gptq", "gptq_v2"), f"the {layout} packing")
            _require(entries.get("pack_dtype", "int32") == "int32", "words other than int32")
            # With static groups the columns are stored in their own order.
            _require(not entries.get("desc_act") or entries.get("static_groups"), "act-order")
            sizes = entries.get("bits"), entries.get("group_size")
            return _four_bits(layout.lower(), *sizes, entries.get("sym", True))

        return _read("gptq", read)

    def scheme_of(self, key: str) -> Scheme | None:
        if key == names.HEAD:
            is_plain = not self._has_head
        else:
            # vLLM takes a list that names no expert to be about the other modules alone.
            is_listable = self._only and (self._lists_experts or ".experts" not in key)
            is_plain = bool(is_listable) and not _has_substring(key, self._only)
        spelled = _every_name(key)
        matches = (scheme for rule, scheme in self._rules if any(map(rule.match, spelled)))
        return None if is_plain else next(matches, self.default)


class _AutoRound(Format):
    _LAYOUTS = (
        ("auto_round:auto_gptq", "gptq"),
        ("auto_round:gptqmodel", "gptq_v2"),
        ("auto_round", "gptq_v2"),
        ("auto_round:auto_awq", "awq"),
    )

    def __init__(self, section: dict[str, Any]) -> None:
        self.default = self._scheme(section)
        blocks = _flat(section.get("block_name_to_quantize") or section.get("to_quant_block_names"))
        self._blocks = tuple(block.strip() for entry in blocks for block in entry.split(","))
        self._named: dict[str, Scheme | None] = {}
        self._rules = []
        for name, changes in (section.get("extra_config") or {}).items():
            if re.fullmatch(r"[\w.]+", name):
                self._named[names.key_of(name) or name] = self._scheme(section | changes)
            else:
                self._rules.append((re.compile(name), self._scheme(section | changes)))

    @classmethod
    def _scheme(cls, entries: dict[str, Any]) -> Scheme | None:
        def read() -> Scheme:
            packing = entries.get("packing_format", "auto_round:auto_gptq")
            layout, kind = dict(cls._LAYOUTS).get(packing, ""), entries.get("data_type", "int")
            _require(layout, f"the {packing} packing")
            _require(kind == "int", f"{kind} values")
            _require((entries.get("act_bits") or 16) >= 16, "quantized activations")
            return _four_bits(layout, entries["bits"], entries["group_size"], entries["sym"])

        return None if entries["bits"] >= 16 else _read("auto-round", read)

    def scheme_of(self, key: str) -> Scheme | None:
        for name in key, names.owner_of(key):
            if name in self._named:
                return self._named[name]
        spelled = _every_name(key)
        is_covered = key != names.HEAD and (
            not self._blocks or any(name.startswith(self._blocks) for name in spelled)
        )
        matches = (scheme for rule, scheme in self._rules if any(map(rule.search, spelled)))
        return next(matches, self.default if is_covered else None)


class _ModelOpt(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        entries = section.get("quantization", section)  # The first is its own file's form.
        listed = _flat([entries.get("exclude_modules"), entries.get("ignore")])
        # Older releases name a module by its last words, and use no wildcard.
        globs = (glob for entry in listed for glob in (entry, f"*.{entry}"))
        self._plain = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
        is_mixed = _algorithm(entries) == "MIXED_PRECISION"
        self.default = None if is_mixed else _read("modelopt", self._scheme, entries)
        self._named = {
            names.key_of(name) or name: _read("modelopt", self._scheme, own)
            for name, own in (entries["quantized_layers"] if is_mixed else {}).items()
        }

    @staticmethod
    def _scheme(entries: dict[str, Any]) -> Scheme:
        algorithm = _algorithm(entries)
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            groups = (entries.get("config_groups") or {"": {"weights": entries}}).values()
            size = next(iter(groups))["weights"].get("group_size") or nvfp4.BLOCK
            return _nvfp4(size, algorithm == "NVFP4")
        _require(algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), algorithm)
        return Scheme("fp8_tensor" if algorithm == "FP8" else "fp8_rows")

    def scheme_of(self, key: str) -> Scheme | None:
        if any(map(self._plain.match, _every_name(key))):
            return None
        return self._named.get(key) or self._named.get(names.owner_of(key), self.default)


def _algorithm(entries: dict[str, Any]) -> str:
    return str(entries.get("quant_algo")).upper()


def _covers(target: str, modules: Iterable[str]) -> bool:
    """compressed-tensors lists whole names, and patterns after `re:`."""
    if target.startswith("re:"):
        return any(re.match(target[3:], name) for name in modules)
    return target in modules


class _CompressedTensors(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        _require(not section.get("transform_config"), "transforms of the activations")
        sparsity = section.get("sparsity_config") or {}
        _require(sparsity.get("format", "dense") == "dense", "sparse weights")
        self._plain = _flat(section.get("ignore"))
        schemes = {
            target: _read("compressed-tensors", self._scheme, group, section.get("format"))
            for group in (section.get("config_groups") or {}).values()
            if group.get("weights")  # The others hold attention's scales.
            for target in _flat(group["targets"])
        }
        self.default, self._of_class = next(iter(schemes.values()), None), schemes.get("Linear")
        # Where targets overlap, the library takes a name first, and then the patterns as they sort.
        self._targets = sorted(schemes.items(), key=lambda item: ("re:" in item[0], item[0]))
        embeddings = names.spellings("embed_tokens")
        is_covered = any(_covers(target, ["Embedding", *embeddings]) for target in schemes)
        _require(self._is_ignored(embeddings) or not is_covered, "quantized embeddings")

    @staticmethod
    def _scheme(group: dict[str, Any], packing: Any) -> Scheme:
        weights, inputs = group["weights"], group.get("input_activations")
        packing, bits = group.get("format") or packing, weights.get("num_bits", 8)
        strategy, symmetric = weights.get("strategy"), weights.get("symmetric", True)
        _require(not group.get("output_activations"), "quantized outputs")
        packings: tuple[str, ...]
        if weights.get("type") != "float":
            scheme = _four_bits("pack-quantized", bits, weights.get("group_size"), symmetric)
            _require(not inputs, "4-bit weights with quantized activations")
            packings = ("pack-quantized",)
        elif bits == 4:
            scheme = _nvfp4(weights.get("group_size"), (inputs or {}).get("num_bits") == 4)
            packings = ("nvfp4-pack-quantized",)
        else:
            _require(strategy != "group", "8-bit floats in groups")
            block, layout = weights.get("block_structure"), "fp8_tensor"
            layout = "fp8_rows" if strategy == "channel" else layout
            scheme = _block_fp8(block) if block else Scheme(layout)
            packings = "float-quantized", "naive-quantized"
        _require(symmetric or scheme.format == "int4", "floats with zero points")
        _require(weights.get("actorder") not in (True, "group", "dynamic"), "act-order")
        _require(packing in (*packings, "mixed-precision"), f"the {packing} packing")
        return scheme

    def _is_ignored(self, modules: list[str]) -> bool:
        return any(_covers(target, modules) for target in self._plain)

    def scheme_of(self, key: str) -> Scheme | None:
        spelled = _every_name(key)
        matches = (scheme for target, scheme in self._targets if _covers(target, spelled))
        return None if self._is_ignored(spelled) else next(matches, self._of_class)


_READERS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "fp8": _Fp8,
    FP8_AT_LOAD["quant_method"]: _Fp8AtLoad,
    "awq": _Awq,
    "gptq": _Gptq,
    "auto-round": _AutoRound,
    "modelopt": _ModelOpt,
    "compressed-tensors": _CompressedTensors,
}


def method_of(section: Any) -> str:
    if not isinstance(section, dict):
        return str(section)
    method = str(section.get("quant_method") or "")
    # vLLM adds the algorithm to ModelOpt's name, and ModelOpt's own file gives none.
    if method.startswith("modelopt") or (not method and "quantization" in section):
        return "modelopt"
    return method or str(section.get("quant_algo") or "unnamed method")


def completed(section: Any, read_file: Callable[[str], Any]) -> Any:
    """Older releases of ModelOpt keep all of the section, or its layers, in a file of their own."""
    if section is not None:
        is_mixed = method_of(section) == "modelopt" and _algorithm(section) == "MIXED_PRECISION"
        if not is_mixed or "quantized_layers" in section:
            return section
    return read_file(MODELOPT_FILE) or section


def read_format(section: Any) -> Format:
    method = method_of(section)
    reader = _READERS.get(method.lower().replace("_", "-")) if isinstance(section, dict) else None
    if reader is None:
        return Unread(f"our kernels lack the quantization method {method}")
    try:
        return reader(section)
    except _Lacked as variant:
        return Unread(f"our kernels lack {method} with {variant}")
    except (AttributeError, KeyError, TypeError, re.error) as error:
        return Unread(f"the {method} quantization_config has {error!r}")
