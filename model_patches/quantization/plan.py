"""How each rank holds each projection of a quantized checkpoint, and which are left to vLLM."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from corex_ops.formats import fp8, nvfp4
from model_patches.quantization import names
from model_patches.quantization.formats import BLOCK, GROUPS, Format, Scheme

_QUANTIZED_ONLY = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


class Handover(NamedTuple):
    """Why quantized modules that our kernels take go to vLLM's all the same, if they do."""

    experts: str | None = None
    projections: Callable[[Scheme], str | None] = lambda _: None
    fp4_inputs: str | None = None


_NO_HANDOVER = Handover()


class Plan:
    """`text` is the text model's config, and `tensors` the checkpoint's names, if they are known.

    They overrule the config's lists.
    """

    def __init__(
        self,
        form: Format,
        text: dict[str, Any],
        ranks: int = 1,
        expert_slices: int | None = None,
        tensors: Iterable[str] = (),
        handover: Handover = _NO_HANDOVER,
    ) -> None:
        self.text, self.format, self._handover = text, form, handover
        self._ranks, self._expert_slices = ranks, expert_slices or ranks
        self.is_quantized: dict[str, bool] = {}  # of the modules that `tensors` names
        self._stored_parts: dict[str, list[str]] = {}
        self._stored_schemes: dict[str, list[Scheme | None]] = {}
        self.has_cache_scales = False
        for tensor in tensors:
            module, leaf = names.split_name(tensor)
            key = names.key_of(module)
            if key and key not in self.is_quantized:
                self._stored_parts.setdefault(names.owner_of(key), []).append(key)
            name = key or module.removeprefix("model.")
            self.is_quantized[name] = self.is_quantized.get(name) or leaf in _QUANTIZED_ONLY
            self.has_cache_scales |= leaf in ("k_scale", "v_scale")

    def owners(self) -> Iterator[str]:
        """vLLM's modules in the text model that may hold quantized weights."""
        for layer, kind in enumerate(names.layer_types(self.text)):
            yield from (f"layers.{layer}.{module}" for module in names.modules_of(kind, self.text))
        yield names.HEAD

    def stored(self, key: str) -> Scheme | None:
        """How the checkpoint stores one of its modules. None is unquantized."""
        if key == names.HEAD and self.text.get("tie_word_embeddings"):
            return None
        is_quantized = self.is_quantized.get(key) if self.format.is_in_files else None
        if is_quantized is not None:
            return (self.format.scheme_of(key) or self.format.default) if is_quantized else None
        # Many lists leave these out, since vLLM hardly ever quantizes them.
        return None if names.is_held_plain(key) else self.format.scheme_of(key)

    def why_left(self, owner: str) -> str | None:
        """Why one of vLLM's modules keeps vLLM's own method, or None."""
        schemes = list(filter(None, self._schemes(owner)))
        reasons: list[str | None] = [scheme.lacked for scheme in schemes]
        asked, is_experts = self._handover, owner.endswith(".experts")
        # vLLM's packed layouts cannot cut GDN's few gates among ranks.
        is_kept = names.is_held_plain(owner) or owner.endswith(names.GDN_GATES)
        for scheme in () if any(reasons) or is_kept else schemes:
            reasons.append(asked.experts if is_experts else asked.projections(scheme))
            reasons.append(asked.fp4_inputs if scheme.has_fp4_inputs else None)
        return next(filter(None, reasons), None)

    def held(self, owner: str) -> Scheme | None:
        """How a rank holds one of vLLM's modules in our layouts.

        If None, what is quantized is widened at load, unless it is left to vLLM.
        """
        scheme, *others = set(self._schemes(owner))
        if others or not scheme or self.why_left(owner):
            return None
        # An op takes one quantized format, and of these two modules this is the small one.
        partner = names.partner_of(owner)
        if partner and (larger := self.held(partner)) and larger.format != scheme.format:
            return None
        return self._on_a_rank(owner, scheme)

    def widened(self) -> list[str]:
        """The modules with quantized parts that are held unquantized."""
        return [
            owner
            for owner in self._every_owner()
            if any(self._schemes(owner)) and not self.held(owner) and not self.why_left(owner)
        ]

    def left(self) -> dict[str, str]:
        """The modules that keep vLLM's method, each with the reason."""
        return {owner: reason for owner in self._every_owner() if (reason := self.why_left(owner))}

    def formats_by_module(self) -> dict[str, str]:
        """By their names within a layer, the usual format of those that any layer quantizes."""
        schemes = {owner: self.held(owner) for owner in self.owners()}
        pairs = Counter((names.within_layer(n), held.format) for n, held in schemes.items() if held)
        return dict(sorted(pairs, key=pairs.__getitem__))

    def _every_owner(self) -> list[str]:
        stored = (
            key for key, parts in self._stored_parts.items() if names.shape_of(parts[0], self.text)
        )
        return list(dict.fromkeys([*self.owners(), *stored]))

    def _schemes(self, owner: str) -> list[Scheme | None]:
        """Of its parts that differ in being quantized, or in more than their expert's number."""
        if owner not in self._stored_schemes:
            stored = self._stored_parts.get(owner, [])
            kinds = {(key.rpartition(".")[2], self.is_quantized[key]): key for key in stored[::-1]}
            parts = list(kinds.values()) or names.parts_of(owner)
            self._stored_schemes[owner] = list(map(self.stored, parts))
        return self._stored_schemes[owner]

    def _on_a_rank(self, owner: str, scheme: Scheme) -> Scheme | None:
        """None if a rank's part, or a stacked one, would start inside a block or a short group."""
        if names.is_held_plain(owner) or (owner == names.HEAD and scheme.layout == "fp8"):
            return None  # vLLM's loader for the head counts no blocks.
        ranks = self._expert_slices if owner.endswith(".experts") else self._ranks
        if owner.endswith(names.GDN_GATES) and self.text["linear_num_value_heads"] // ranks % 4:
            return None  # The tuned kernels take 4-bit rows in eights, and this matrix is tiny.
        group = scheme.group
        for part in names.parts_of(owner):
            rows, columns = names.shape_of(part, self.text) or (0, 0)
            if part.endswith(names.SPLIT_BY_COLUMNS):
                columns, runs = columns // ranks, [rows]
                cuts = [columns] if ranks > 1 else []
            else:
                cuts = runs = self._row_runs(part, rows, ranks)
            if scheme.layout == "fp8" and any(size % BLOCK for size in cuts):
                # The ranks that share an MLP's block each hold a copy of its scale.
                is_low = ".mlp." in owner and cuts[0] in fp8.LOW_BLOCKS and ranks > 1
                if not is_low or self.text["hidden_size"] % cuts[0]:
                    return None
                group = cuts[0]
            if scheme.format == "nvfp4" and columns % nvfp4.COLUMN_UNIT:
                return None
            if scheme.format == "int4":
                # Likewise for a group. Zero points are held two rows to a byte.
                group = math.gcd(group, columns)
                if group not in GROUPS or (not scheme.symmetric and any(n % 2 for n in runs)):
                    return None
        return scheme._replace(group=group)

    def _row_runs(self, part: str, rows: int, ranks: int) -> list[int]:
        """The runs of rows that a rank takes from one matrix."""
        if part.endswith(("k_proj", "v_proj")):
            return [max(rows // ranks, self.text["head_dim"])]
        if part.endswith("in_proj_qkv"):
            keys = self.text["linear_num_key_heads"] * self.text["linear_key_head_dim"]
            return [keys // ranks, (rows - 2 * keys) // ranks]
        return [rows // ranks]


def describe(modules: Iterable[str]) -> str:
    """Their number and their kinds, for a message."""
    kinds = [module.rpartition(".")[2] for module in modules]
    return f"{len(kinds)} module{'s' * (len(kinds) != 1)} ({', '.join(sorted(set(kinds)))})"


def on_vllms_kernels(left: dict[str, str]) -> list[str]:
    """A sentence for each reason."""
    return [
        f"vLLM's kernels run {describe(key for key in left if left[key] == reason)}: {reason}"
        for reason in dict.fromkeys(left.values())
    ]
