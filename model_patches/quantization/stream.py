"""Rewrites a checkpoint's tensors, as they are read, into those that the model holds."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from model_patches.quantization import layouts, names
from model_patches.quantization.formats import BLOCK, Scheme
from model_patches.quantization.plan import Plan
from model_patches.quantization.stored import (
    ROLES,
    SCALES,
    TENSOR_SCALE,
    UNUSED,
    VALUES,
    ZEROS,
    CheckpointError,
    is_plain,
    roles_of,
)

Tensors = Iterable[tuple[str, Tensor]]
# What a projection may also hold: its bias, and the scales of the KV cache.
_NOT_OF_THE_MATRIX = re.compile(r"bias|([qkv]+|output)_(scale|zero_point)")


class Held(NamedTuple):
    """How the model holds one of vLLM's modules."""

    scheme: Scheme
    slices: int  # into which the ranks cut its columns, if they cut any


def _matrices(module: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Stacked experts become modules of their own."""
    parent, _, leaf = module.rpartition(".")
    if parent.endswith(".experts"):
        yield from ((f"{parent}.{index}.{leaf}", matrix) for index, matrix in enumerate(tensor))
    else:
        yield module, tensor


class CheckpointStream:
    """What the model does not hold in our layouts is widened to `dtype`.

    Modules that are left to vLLM pass unread, as do those outside `layers`, which it will drop.
    """

    def __init__(
        self,
        plan: Plan,
        held: Callable[[str], Held | None],
        device: torch.device,
        dtype: torch.dtype,
        layers: Container[str] | None = None,
    ) -> None:
        self._layers, self._left = layers, plan.left()
        self._plan, self._held, self._device, self._dtype = plan, held, device, dtype
        # The matrices that have had only some of the tensors that are needed together.
        # A trainer may send one matrix's tensors in several calls.
        self.waiting: dict[str, dict[str, Tensor]] = {}

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            module, leaf = names.split_name(name)
            key = None if _NOT_OF_THE_MATRIX.fullmatch(leaf) else names.key_of(module)
            shape = key and self._is_read(key) and names.shape_of(key, self._plan.text)
            if not key or not shape:
                yield name, tensor
                continue
            if leaf not in ROLES:  # It may change the product, as a scale for each input does.
                raise CheckpointError(f"{name} is no part of the format that the config gives")
            if ROLES[leaf] == UNUSED:
                continue
            held = self._held(names.owner_of(key))
            if not held and is_plain(leaf, tensor):
                yield name, tensor
                continue
            if not (stored := self._plan.format.scheme_of_kind(key)) or stored.lacked:
                raise CheckpointError(f"{name} is quantized, but the config gives it no format")
            for part, matrix in _matrices(module, tensor):
                found = layouts.to_common_layout(name, leaf, matrix, stored, shape, self._device)
                for role, value in found.items():
                    if held:
                        yield from self._as_held(part, stored, held, shape[0], role, value)
                    elif whole := self._gather(part, roles_of(stored), role, value):
                        yield f"{part}.weight", layouts.widen(whole, stored, shape, self._dtype)

    def require_nothing_waits(self) -> None:
        """For the end of a whole checkpoint."""
        for module, tensors in self.waiting.items():
            raise CheckpointError(f"{module} lacks tensors: it has only {', '.join(tensors)}")

    def _is_read(self, key: str) -> bool:
        is_built = self._layers is None or names.layer_of(key) in self._layers
        return is_built and names.owner_of(key) not in self._left

    def _gather(
        self, module: str, roles: tuple[str, ...], role: str, tensor: Tensor
    ) -> dict[str, Tensor] | None:
        """A tensor for each of `roles`, once all have come."""
        tensors = self.waiting.setdefault(module, {})
        tensors[role] = tensor.to(self._device, copy=True)  # Some loaders reuse their buffer.
        return self.waiting.pop(module) if len(tensors) == len(roles) else None

    def _as_held(
        self, module: str, stored: Scheme, held: Held, rows: int, role: str, tensor: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        """vLLM cuts scales as it cuts values, so ranks that share a scale each get a copy."""
        slices = held.slices if module.endswith(names.SPLIT_BY_COLUMNS) else 1
        group = held.scheme.group
        if role == VALUES:
            pass
        elif stored.format == "nvfp4":
            if not (both := self._gather(module, (SCALES, TENSOR_SCALE), role, tensor)):
                return
            role, tensor = SCALES, layouts.join_scales(both[SCALES], both[TENSOR_SCALE], slices)
        elif stored.scales_rows:
            tensor = tensor.expand(-1, slices)
        elif stored.format == "fp8":
            tensor = tensor.repeat_interleave(BLOCK // group, dim=0)[: -(-rows // group)]
            if slices > tensor.shape[1]:
                tensor = tensor.repeat_interleave(BLOCK // group, dim=1)[:, :slices]
        elif group != stored.group:
            tensor = tensor.repeat_interleave(stored.group // group, dim=1)
        yield f"{module}.{role}", layouts.pair_rows(tensor) if role == ZEROS else tensor
