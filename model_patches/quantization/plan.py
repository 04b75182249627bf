"""How each rank holds each projection of a quantized checkpoint."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from model_patches.quantization import names
from model_patches.quantization.formats import (
    BLOCK,
    GROUPS,
    Scheme,
    UnsupportedVariant,
    read_format,
)

_SPLIT_BY_COLUMNS = ("o_proj", "out_proj", "down_proj")
_GATES = ("gate", "shared_expert_gate")
_STACKED_EXPERTS = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(_\w+)?")
_LARGE = re.compile(r"mlp\.(experts|\w+_proj)$")
_QUANTIZED_ONLY = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


def split_name(tensor: str) -> tuple[str, str]:
    """A tensor's module, and its name there. Stacked experts are named as if they were a module."""
    if stacked := _STACKED_EXPERTS.fullmatch(tensor):
        return stacked[1], f"weight{stacked[2] or ''}"
    module, _, leaf = tensor.rpartition(".")
    return module, leaf


class Plan:
    """Raises `UnsupportedVariant` if our layers cannot run this model.

    `text` is the text model's config, and `tensors` the checkpoint's names, where they are known.
    They overrule the config's lists.
    """

    def __init__(
        self,
        section: Any,
        text: dict[str, Any],
        ranks: int = 1,
        expert_slices: int | None = None,
        tensors: Iterable[str] = (),
    ) -> None:
        self.text, self.format = text, read_format(section)
        self._ranks, self._expert_slices = ranks, expert_slices or ranks
        self.is_quantized: dict[str, bool] = {}  # of the modules that `tensors` names
        self._stored_parts: dict[str, list[str]] = {}
        self._held: dict[str, Scheme | None] = {}
        self.has_cache_scales = False
        for tensor in tensors:
            module, leaf = split_name(tensor)
            key = names.key_of(module)
            if key and key not in self.is_quantized:
                self._stored_parts.setdefault(names.owner_of(key), []).append(key)
            name = key or module.removeprefix("model.")
            self.is_quantized[name] = self.is_quantized.get(name) or leaf in _QUANTIZED_ONLY
            self.has_cache_scales |= leaf in ("k_scale", "v_scale")
        # Experts and a dense model's MLP are most of the weights, and too large to widen.
        large = [owner for owner in self.owners() if _LARGE.search(owner)]
        for owner in large:
            self._require_whole_blocks(owner)
        if len(unlike := [owner for owner in large if self._is_widened(owner)]) > 1:
            raise UnsupportedVariant(
                f"the matrices of {unlike[0]} and {len(unlike) - 1} more such modules differ in "
                "their formats, and our kernels take one for each"
            )

    def owners(self) -> Iterator[str]:
        """vLLM's modules in the decoder layers that may hold quantized weights."""
        for layer, kind in enumerate(names.layer_types(self.text)):
            yield from (f"layers.{layer}.{module}" for module in names.modules_of(kind, self.text))

    def stored(self, key: str) -> Scheme | None:
        """How the checkpoint stores one of its modules. None is unquantized."""
        if (is_quantized := self.is_quantized.get(key)) is not None:
            return (self.format.scheme_of(key) or self.format.default) if is_quantized else None
        # Many lists leave out the gates, since vLLM never quantizes them.
        return None if key.rpartition(".")[2] in _GATES else self.format.scheme_of(key)

    def held(self, owner: str) -> Scheme | None:
        """How a rank holds one of vLLM's modules. If None, what is quantized is widened at load."""
        if owner not in self._held:
            scheme = self._common_scheme(owner)
            self._held[owner] = scheme and self._on_a_rank(owner, scheme)
        return self._held[owner]

    def widened(self) -> list[str]:
        """The modules with quantized parts that are held unquantized."""
        owners = dict.fromkeys([*self.owners(), *self._stored_parts])
        return list(filter(self._is_widened, owners))

    def formats_by_module(self) -> dict[str, str]:
        """By their names within a layer, of the modules that any layer holds quantized."""
        schemes = {owner: self.held(owner) for owner in self.owners()}
        return {name.split(".", 2)[2]: held.format for name, held in schemes.items() if held}

    def _is_widened(self, owner: str) -> bool:
        return not self.held(owner) and any(map(self.stored, self._parts(owner)))

    def _parts(self, owner: str) -> list[str]:
        """Those that differ in being quantized, or in more than their expert's number."""
        stored = self._stored_parts.get(owner, ())
        kinds = {(key.rpartition(".")[2], self.is_quantized[key]): key for key in stored[::-1]}
        return list(kinds.values()) or names.parts_of(owner)

    def _common_scheme(self, owner: str) -> Scheme | None:
        schemes = set(map(self.stored, self._parts(owner)))
        return schemes.pop() if len(schemes) == 1 else None

    def _on_a_rank(self, owner: str, scheme: Scheme) -> Scheme | None:
        """None if a rank's part, or a stacked one, would start inside a block or a short group."""
        leaf = owner.rpartition(".")[2]
        if leaf in _GATES:
            return None
        ranks, group = self._expert_slices if leaf == "experts" else self._ranks, scheme.group
        if leaf == "in_proj_ba" and self.text["linear_num_value_heads"] // ranks % 4:
            return None  # The tuned kernels take 4-bit rows in eights, and this matrix is tiny.
        for part in names.parts_of(owner):
            rows, columns = names.shape_of(part, self.text) or (0, 0)
            if part.endswith(_SPLIT_BY_COLUMNS):
                columns, runs = columns // ranks, [rows]
                is_whole = ranks == 1 or columns % BLOCK == 0
            else:
                runs = self._row_runs(part, rows, ranks)
                is_whole = all(size % BLOCK == 0 for size in runs)
            if scheme.format == "fp8" and not is_whole:
                return None
            if not scheme.symmetric and any(size % 2 for size in runs):
                return None  # Zero points are held two rows to a byte.
            # Ranks that share a group each hold a copy of its scale.
            group = math.gcd(group, columns)
        if scheme.format == "fp8":
            return scheme
        return scheme._replace(group=group) if group in GROUPS else None

    def _row_runs(self, part: str, rows: int, ranks: int) -> list[int]:
        """The runs of rows that a rank takes from one matrix."""
        if part.endswith(("k_proj", "v_proj")):
            return [max(rows // ranks, self.text["head_dim"])]
        if part.endswith("in_proj_qkv"):
            keys = self.text["linear_num_key_heads"] * self.text["linear_key_head_dim"]
            return [keys // ranks, (rows - 2 * keys) // ranks]
        return [rows // ranks]

    def _require_whole_blocks(self, owner: str) -> None:
        is_experts = owner.endswith("experts")
        if (scheme := self._common_scheme(owner)) and not self.held(owner):
            width = self.text["moe_intermediate_size" if is_experts else "intermediate_size"]
            width //= self._expert_slices if is_experts else self._ranks
            unit = BLOCK if scheme.format == "fp8" else GROUPS[0]
            raise UnsupportedVariant(
                f"a rank holds {width} columns of {'each expert' if is_experts else 'the MLP'}, "
                f"and our {scheme.format} kernels need a multiple of {unit}"
            )
