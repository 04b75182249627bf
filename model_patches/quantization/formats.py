"""Reads a `quantization_config`: whether our kernels take it, and which modules it covers.

This is the one rule for the engine, the CPU platform and `doctor`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from model_patches.quantization import names

BLOCK = 128
GROUPS = (32, 64, 128)


class UnsupportedVariant(ValueError):
    """Our kernels lack this kind of quantization. The message says which kind it is."""


class Scheme(NamedTuple):
    """How a checkpoint stores one matrix."""

    layout: str  # fp8, gptq, gptq_v2, awq or pack-quantized
    group: int = BLOCK  # the columns that share a scale
    symmetric: bool = True

    @property
    def format(self) -> str:
        return "fp8" if self.layout == "fp8" else "int4"


def _require(condition: object, variant: str) -> None:
    if not condition:
        raise UnsupportedVariant(variant)


def _four_bits(layout: str, bits: Any, group: Any, symmetric: Any) -> Scheme:
    _require(bits == 4, f"{bits}-bit weights")
    _require(group not in (-1, None), "a scale for each channel")
    _require(group in GROUPS, f"groups of {group}")
    return Scheme(layout, group, bool(symmetric))


def _block_fp8(block: Any) -> Scheme:
    _require(block, "a scale for each tensor or channel")
    _require(block in ([BLOCK, BLOCK], (BLOCK, BLOCK), "128x128"), f"blocks of {block}")
    return Scheme("fp8")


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


class Format(ABC):
    """`default` is for a module that is stored quantized although the lists leave it out."""

    default: Scheme | None

    @abstractmethod
    def scheme_of(self, key: str) -> Scheme | None:
        """What the config's lists say of a checkpoint's module. None is unquantized."""

    def scheme_of_kind(self, key: str) -> Scheme | None:
        """Of a quantized module. One expert stands for all: searching for each takes seconds."""
        kind = f"{names.owner_of(key)}.{key.rpartition('.')[2]}"
        if kind not in self._kinds:
            self._kinds[kind] = self.scheme_of(key) or self.default
        return self._kinds[kind]

    @cached_property
    def _kinds(self) -> dict[str, Scheme | None]:
        return {}


class _Fp8(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        self.default = _block_fp8(section.get("weight_block_size"))
        _require(section.get("activation_scheme") != "static", "static activation scales")
        _require(section.get("fmt", "e4m3") == "e4m3", f"{section.get('fmt')} values")
        experts = section.get("store_dtype") or section.get("expert_dtype") or "fp8"
        _require(experts == "fp8", f"{experts} experts")
        listed = _flat([section.get("ignored_layers"), section.get("modules_to_not_convert")])
        self._plain = [f".{entry}." for entry in listed]

    def scheme_of(self, key: str) -> Scheme | None:
        text = " ".join(f".{name}." for name in _every_name(key))
        return None if any(entry in text for entry in self._plain) else self.default


class _Awq(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        packing = str(section.get("version") or section.get("format") or "gemm").lower()
        _require(packing == "gemm", f"the {packing} packing")
        _require(not section.get("lm_head"), "a quantized LM head")
        bits = section.get("bits", section.get("w_bit"))
        group = section.get("group_size", section.get("q_group_size"))
        self.default = _four_bits("awq", bits, group, not section.get("zero_point", True))
        self._plain = _flat(section.get("modules_to_not_convert"))

    def scheme_of(self, key: str) -> Scheme | None:
        return None if _has_substring(key, self._plain) else self.default


class _Gptq(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        _require(not section.get("lm_head"), "a quantized LM head")
        self.default = self._scheme(section)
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
        layout = str(entries.get("checkpoint_format") or entries.get("format") or "gptq").lower()
        _require(layout in ("gptq", "gptq_v2"), f"the {layout} packing")
        _require(entries.get("pack_dtype", "int32") == "int32", "words other than int32")
        # With static groups the columns are stored in their own order.
        _require(not entries.get("desc_act") or entries.get("static_groups"), "act-order")
        sizes = entries.get("bits"), entries.get("group_size")
        return _four_bits(layout, *sizes, entries.get("sym", True))

    def scheme_of(self, key: str) -> Scheme | None:
        # vLLM takes a list that names no expert to be about the other modules alone.
        is_listable = self._only and (self._lists_experts or ".experts" not in key)
        if is_listable and not _has_substring(key, self._only):
            return None
        spelled = _every_name(key)
        matches = (scheme for rule, scheme in self._rules if any(map(rule.match, spelled)))
        return next(matches, self.default)


class _Targets:
    """compressed-tensors' way to list modules: whole names, and patterns after `re:`."""

    def __init__(self, entries: Any) -> None:
        self.names = set(_flat(entries))
        self._patterns = [re.compile(name[3:]) for name in self.names if name.startswith("re:")]

    def cover(self, *modules: str) -> bool:
        return any(
            name in self.names or any(pattern.match(name) for pattern in self._patterns)
            for name in modules
        )


class _CompressedTensors(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        _require(not section.get("transform_config"), "transforms of the activations")
        sparsity = section.get("sparsity_config") or {}
        _require(sparsity.get("format", "dense") == "dense", "sparse weights")
        self._plain = _Targets(section.get("ignore"))
        self._groups = [
            (_Targets(group["targets"]), self._scheme(group, section.get("format")))
            for group in (section.get("config_groups") or {}).values()
            if group.get("weights")  # The others hold attention's scales.
        ]
        self.default = self._groups[0][1] if self._groups else None
        head, embedding = ("lm_head", "language_model.lm_head"), names.spellings("embed_tokens")
        for targets, _ in self._groups:
            _require(not targets.cover(*head) or self._plain.cover(*head), "a quantized LM head")
            is_covered = targets.cover("Embedding", *embedding)
            _require(not is_covered or self._plain.cover(*embedding), "quantized embeddings")

    @staticmethod
    def _scheme(group: dict[str, Any], packing: Any) -> Scheme:
        weights, inputs = group["weights"], group.get("input_activations")
        packing, bits = group.get("format") or packing, weights.get("num_bits", 8)
        _require(not group.get("output_activations"), "quantized outputs")
        if weights.get("type") == "float":
            _require(bits == 8, f"{bits}-bit floats ({packing})")
            _require(weights.get("strategy") != "group", "8-bit floats in groups")
            scheme = _block_fp8(weights.get("block_structure"))
            _require(not inputs or inputs.get("dynamic"), "static activation scales")
            _require(packing in ("float-quantized", "naive-quantized"), f"the {packing} packing")
            return scheme
        symmetric = weights.get("symmetric", True)
        scheme = _four_bits("pack-quantized", bits, weights.get("group_size"), symmetric)
        _require(weights.get("actorder") not in (True, "group", "dynamic"), "act-order")
        _require(not inputs, "4-bit weights with quantized activations")
        _require(packing == "pack-quantized", f"the {packing} packing")
        return scheme

    def scheme_of(self, key: str) -> Scheme | None:
        spelled = _every_name(key)
        if self._plain.cover(*spelled):
            return None
        by_name = (scheme for targets, scheme in self._groups if targets.cover(*spelled))
        by_class = (scheme for targets, scheme in self._groups if "Linear" in targets.names)
        return next(by_name, None) or next(by_class, None)


_FORMATS: dict[str, type[_Fp8 | _Awq | _Gptq | _CompressedTensors]] = {
    "fp8": _Fp8,
    "awq": _Awq,
    "gptq": _Gptq,
    "compressed-tensors": _CompressedTensors,
}


def method_of(section: Any) -> str:
    if not isinstance(section, dict):
        return str(section)
    return str(section.get("quant_method") or section.get("quant_algo") or "unnamed method")


def read_format(section: Any) -> Format:
    """Raises `UnsupportedVariant` unless our kernels take every scheme in `section`."""
    method = method_of(section)
    kind = _FORMATS.get(method.lower().replace("_", "-")) if isinstance(section, dict) else None
    if kind is None:
        raise UnsupportedVariant(f"our kernels lack the quantization method {method}")
    try:
        return kind(section)
    except UnsupportedVariant as variant:
        raise UnsupportedVariant(f"our kernels lack {method} with {variant}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise UnsupportedVariant(f"the {method} quantization_config has {error!r}") from error
