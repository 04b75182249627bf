"""`quant_method: compressed-tensors`."""

import re
from functools import partial
from itertools import chain
from typing import Any

from model_patches.quantization import names
from model_patches.quantization.dialects.lists import flat, is_listed
from model_patches.quantization.dialects.schemes import (
    block_fp8,
    four_bits,
    nvfp4_scheme,
    read_scheme,
    require,
)
from model_patches.quantization.formats import Format, Scheme


def _covers(targets: list[str], module: str) -> bool:
    """compressed-tensors lists whole names, and patterns after `re:`."""
    return any(
        re.match(target[3:], module) if target.startswith("re:") else target == module
        for target in targets
    )


class CompressedTensors(Format):
    def __init__(self, section: dict[str, Any]) -> None:
        require(not section.get("transform_config"), "transforms of the activations")
        sparsity = section.get("sparsity_config") or {}
        require(sparsity.get("format", "dense") == "dense", "sparse weights")
        self._plain = flat(section.get("ignore"))
        schemes = {
            target: read_scheme("compressed-tensors", self._scheme, group, section.get("format"))
            for group in (section.get("config_groups") or {}).values()
            if group.get("weights")  # The others hold attention's scales.
            for target in flat(group["targets"])
        }
        self.default, self._of_target = next(iter(schemes.values()), None), schemes
        # Where targets overlap, the library takes a name first, and then the patterns as they sort.
        self._targets = sorted(schemes, key=lambda target: ("re:" in target, target))

    @staticmethod
    def _scheme(group: dict[str, Any], packing: Any) -> Scheme:
        weights, inputs = group["weights"], group.get("input_activations")
        packing, bits = group.get("format") or packing, weights.get("num_bits", 8)
        strategy, symmetric = weights.get("strategy"), weights.get("symmetric", True)
        require(not group.get("output_activations"), "quantized outputs")
        packings: tuple[str, ...]
        if weights.get("type") != "float":
            scheme = four_bits("pack-quantized", bits, weights.get("group_size"), symmetric)
            require(not inputs, "4-bit weights with quantized activations")
            packings = ("pack-quantized",)
        elif bits == 4:
            scheme = nvfp4_scheme(weights.get("group_size"), (inputs or {}).get("num_bits") == 4)
            packings = ("nvfp4-pack-quantized",)
        else:
            require(strategy != "group", "8-bit floats in groups")
            block, layout = weights.get("block_structure"), "fp8_tensor"
            layout = "fp8_rows" if strategy == "channel" else layout
            scheme = block_fp8(block) if block else Scheme(layout)
            packings = "float-quantized", "naive-quantized"
        require(symmetric or scheme.format == "int4", "floats with zero points")
        require(weights.get("actorder") not in (True, "group", "dynamic"), "act-order")
        require(packing in (*packings, "mixed-precision"), f"the {packing} packing")
        return scheme

    def scheme_of(self, key: str) -> Scheme | None:
        if is_listed(key, partial(_covers, self._plain)):
            return None
        named = (target for target in self._targets if is_listed(key, partial(_covers, [target])))
        classes = ["Embedding", "Linear"] if key == names.EMBEDDINGS else ["Linear"]
        return next(filter(None, map(self._of_target.get, chain(named, classes))), None)
