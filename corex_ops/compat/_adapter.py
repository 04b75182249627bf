"""Puts a function into its modules, with errors that name the arguments as its caller does."""

import re
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor

from corex_ops.ops import published

_Function = TypeVar("_Function", bound=Callable[..., Any])

UNIFIED, FULL = "ix_unified_bridge", "ix_full_bridge"
BUILT: dict[str, ModuleType] = {}


def adapter(*modules: str, name: str = "", **renamed: str) -> Callable[[_Function], _Function]:
    """`name` is the function's in those modules. `renamed` maps an op's arguments to its own."""

    def export(function: _Function) -> _Function:
        public = name or function.__name__

        @wraps(function)
        def reworded(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except ValueError as error:
                first, _, rest = re.sub(r"^[\w:]+: ", "", str(error)).partition(" ")
                raise ValueError(f"{public}: {renamed.get(first, first)} {rest}") from None

        for each in modules:
            empty = module_from_spec(ModuleSpec(f"corex_ops.compat.{each}", None))
            members = vars(BUILT.setdefault(each, empty))
            members[public] = reworded
            members["__all__"] = sorted([*members.get("__all__", ()), public])
        return published(reworded, f"corex_ops.compat.{modules[0]}", public)

    return export


class Shapes(dict[str, int]):
    """Checks tensors before an adapter reshapes them. The ops check all else.

    A shape is written as names with spaces between, such as "T H". A name takes its size from the
    first argument that has it.
    """

    def check(self, name: str, tensor: Tensor, shape: str | None = None) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is {tensor!r}; expected a tensor")
        names = shape.split() if shape else []
        if names and (
            tensor.dim() != len(names)
            or any(
                size != (int(key) if key.isdigit() else self.setdefault(key, size))
                for key, size in zip(names, tensor.shape, strict=True)
            )
        ):
            actual = ", ".join(map(str, tensor.shape))
            wanted = ", ".join(f"{key}={self[key]}" if key in self else key for key in names)
            raise ValueError(f"{name} has shape ({actual}); expected ({wanted})")
        return tensor


def flat(name: str, tensor: Tensor, count: int | None = None) -> Tensor:
    """`tensor`, which holds `count` values in any shape, as one row."""
    if count not in (Shapes().check(name, tensor).numel(), None):
        raise ValueError(f"{name} has {tensor.numel()} values; expected {count}")
    return tensor.reshape(tensor.numel())


def has_rank(tensor: object, rank: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == rank


def require_like(name: str, tensor: Tensor, model: Tensor, any_float: bool = False) -> Tensor:
    """For an argument that torch computes with, and no op sees."""
    fits = tensor.is_floating_point() if any_float else tensor.dtype == model.dtype
    if not fits or tensor.device != model.device:
        wanted = f"{'floats' if any_float else model.dtype} on {model.device}"
        raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}; expected {wanted}")
    return tensor
