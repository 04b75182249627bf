"""Ticks a checkpoint's tensors off against the manifest."""

import re
from collections.abc import Collection, Container, Iterator
from typing import Any

from corex_ops.formats import nvfp4
from model_patches.loading.manifest import key_of, manifest, name_of, part_of
from model_patches.quantization import names
from model_patches.quantization.formats import Format, Scheme
from model_patches.quantization.stored import (
    LEAVES,
    ROLES,
    SCALES,
    TENSOR_SCALE,
    VALUES,
    ZEROS,
    CheckpointError,
    require_shape,
    roles_of,
)
from model_patches.shapes import Shape

_MOST_NAMED = 12
_VALUES, _SCALES, _ZEROS = (LEAVES[role] for role in (VALUES, SCALES, ZEROS))
_TENSOR_SCALES = LEAVES[TENSOR_SCALE]
_STACKS = ("gate_up_proj", "down_proj")  # the tensors of all experts that vLLM reads
_PLAIN = ("float16", "bfloat16", "float32", "float64")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class Inventory:
    """Raises `CheckpointError` for a tensor that does not fit the config, or is missing.

    `quantized` is the checkpoint's format, if it has one.
    """

    def __init__(
        self, text: dict[str, Any], vision: dict[str, Any] | None, quantized: Format | None = None
    ) -> None:
        self._quantized = quantized
        self.has_vision = vision is not None
        self._shapes, self._experts = manifest(text, vision), text.get("num_experts", 0)
        self._filled: set[str] = set()
        self._dtypes: dict[str, dict[str, str]] = {}  # of each module's tensors

    def parts(self) -> set[str]:
        return set(map(part_of, self._shapes))

    def expect(self, key: str, shape: Shape) -> None:
        """For a tensor that the config does not describe."""
        self._shapes[key] = shape

    def add(self, name: str, shape: Shape, dtype: str) -> None:
        """`dtype` is torch's name for it."""
        key = key_of(name)
        module, leaf = names.split_name(key)
        self._dtypes.setdefault(module, {})[leaf] = dtype
        role = ROLES.get(leaf)
        if key in self._shapes:
            keys, whole = [key], self._shapes[key]
        elif role in (VALUES, SCALES, ZEROS, TENSOR_SCALE) and (found := self._matrices_in(module)):
            keys, whole = found
        else:
            return  # vLLM refuses a tensor that it has no place for.
        is_plain = len(whole) < 2 or role is None or (leaf == "weight" and dtype in _PLAIN)
        if role and not is_plain and (scheme := self._scheme_of(module)):
            if role in roles_of(scheme):
                require_shape(name, role, shape, scheme, whole)
        elif shape != (expected := whole if is_plain else _packed(leaf, dtype, shape, whole)):
            raise CheckpointError(f"{name} has shape {shape}, but the config gives it {expected}")
        if role not in (SCALES, ZEROS, TENSOR_SCALE):
            self._filled.update(keys)

    def _scheme_of(self, module: str) -> Scheme | None:
        """For a module that is stored quantized, in a format that we read."""
        if not self._quantized or not names.key_of(module):
            return None
        scheme = self._quantized.scheme_of_kind(module)
        return None if scheme and scheme.lacked else scheme

    def _matrices_in(self, module: str) -> tuple[list[str], Shape] | None:
        """The manifest's keys in a module that may stack several, and the stack's shape."""
        parent, _, leaf = module.rpartition(".")
        is_every_expert = parent.endswith(".experts")
        if is_every_expert and leaf not in _STACKS:
            return None
        parents = [f"{parent}.{n}" for n in range(self._experts)] if is_every_expert else [parent]
        parts = names.STACKED.get(leaf, (leaf,))
        keys = [f"{each}.{part}.weight".lstrip(".") for each in parents for part in parts]
        if not keys or keys[0] not in self._shapes:
            return None
        rows = sum(self._shapes[key][0] for key in keys[: len(parts)])
        stack = (self._experts,) if is_every_expert else ()
        return keys, (*stack, rows, *self._shapes[keys[0]][1:])

    def require_whole(self, parts: Collection[str], experts: Container[int] | None = None) -> None:
        """For the end of a checkpoint. A rank holds `parts`, and of each layer these `experts`."""
        if "mtp" in parts and not any(part_of(key) == "mtp" for key in self._filled):
            raise CheckpointError(
                "this checkpoint has no MTP head: it lacks every mtp.* tensor. Serve it without "
                "MTP drafts, or export it again with them"
            )
        missing = [*self._missing_values(parts, experts), *self._missing_scales(parts)]
        if not missing:
            return
        named = [name_of(key, self.has_vision) or key for key in missing[:_MOST_NAMED]]
        more = f" and {len(missing) - len(named)} more" if len(missing) > len(named) else ""
        message = f"the checkpoint lacks tensors that the model reads: {', '.join(named)}{more}"
        if all(part_of(key) == "visual" for key in missing):
            message += ". For text alone, serve this checkpoint with --language-model-only"
        raise CheckpointError(message)

    def _missing_values(self, parts: Collection[str], experts: Container[int] | None) -> list[str]:
        missing: dict[str, None] = {}
        for key in self._shapes:
            if key in self._filled or part_of(key) not in parts:
                continue
            if expert := _EXPERT.fullmatch(key):
                if experts is not None and int(expert[2]) not in experts:
                    continue
                key = self._stack_without_any(expert[1], expert[3]) or key
            missing[key] = None
        return list(missing)

    def _stack_without_any(self, experts: str, leaf: str) -> str | None:
        """The name of the tensor that would hold every expert's matrix, if none has come."""
        stack = f"{experts}.{'down_proj' if leaf == 'down_proj' else 'gate_up_proj'}"
        keys, _ = self._matrices_in(stack) or ([], ())
        return stack if self._filled.isdisjoint(keys) else None

    def _missing_scales(self, parts: Collection[str]) -> Iterator[str]:
        for module, dtypes in self._dtypes.items():
            values = next((dtypes[leaf] for leaf in _VALUES if leaf in dtypes), _PLAIN[0])
            if values in _PLAIN or part_of(module) not in parts:
                continue
            scales = next((dtypes[leaf] for leaf in _SCALES if leaf in dtypes), None)
            is_nvfp4 = (values, scales) == ("uint8", "float8_e4m3fn")
            has_zeros = not dtypes.keys().isdisjoint(_ZEROS)
            if scales is None:
                yield f"{module}.{self._as_others_spell(_SCALES)} (its weight is {values})"
            elif is_nvfp4 and dtypes.keys().isdisjoint(_TENSOR_SCALES):
                yield f"{module}.{self._as_others_spell(_TENSOR_SCALES)}"
            elif (scheme := self._scheme_of(module)) and not (scheme.symmetric or has_zeros):
                yield f"{module}.{self._as_others_spell(_ZEROS)} (its zero points)"

    def _as_others_spell(self, leaves: tuple[str, ...]) -> str:
        used = (leaf for dtypes in self._dtypes.values() for leaf in dtypes if leaf in leaves)
        return next(used, leaves[0])


def _packed(leaf: str, dtype: str, found: Shape, whole: Shape) -> Shape:
    """The shape in a format that we do not read. It is `found` where the dtype does not tell."""
    *outer, columns = whole
    if leaf in _SCALES and dtype == "float8_e4m3fn":
        return *outer, -(-columns // nvfp4.BLOCK)
    if leaf not in _VALUES:
        return found
    if leaf == "weight" and (dtype == "int8" or dtype.startswith("float8")):
        return whole
    is_fp4 = dtype == "uint8" and leaf != "qweight"
    return (*outer, columns // 2) if is_fp4 else (*whole[:-2], *found[-2:])
