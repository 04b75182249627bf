"""One call of a module's function, whose errors name the arguments as its caller knows them."""

import re
from types import TracebackType

import torch
from torch import Tensor

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Call:
    """Checks tensors before an adapter reshapes them, and rewords what the ops still refuse.

    A shape is written as names with spaces between, such as "T H". A name takes its size from the
    first argument that has it. `names` maps an op's arguments to the caller's.
    """

    def __init__(self, function: str, **names: str) -> None:
        self._function, self._names = function, names
        self._device: torch.device | None = None
        self.sizes = {"1": 1}

    def __enter__(self) -> "Call":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, ValueError) and (
            found := re.fullmatch(r"corex::\w+: (\S+)(.*)", str(error), re.DOTALL)
        ):
            raise self.error(self._names.get(found[1], found[1]) + found[2]) from None

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self._function}: {message}")

    def floats(
        self, name: str, tensor: Tensor, shape: str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self._check(name, tensor, shape, _FLOATS if dtype is None else (dtype,))

    def integers(self, name: str, tensor: Tensor, shape: str | None = None) -> None:
        self._check(name, tensor, shape, _INTEGERS)

    def flat(self, name: str, tensor: Tensor, count: int) -> Tensor:
        """`tensor`, which holds `count` values in any shape, as one row."""
        if tensor.numel() != count:
            raise self.error(f"{name} has {tensor.numel()} values; expected {count}")
        return tensor.reshape(count)

    def _check(
        self, name: str, tensor: Tensor, shape: str | None, dtypes: tuple[torch.dtype, ...]
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise self.error(f"{name} is {tensor!r}; expected a tensor")
        if self._device is None:
            self._device = tensor.device
        elif tensor.device != self._device:
            raise self.error(f"{name} is on {tensor.device}; expected {self._device}")
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(_dtype_name, dtypes))
            raise self.error(f"{name} has dtype {_dtype_name(tensor.dtype)}; expected {expected}")
        if shape is None:
            return
        names, known = shape.split(), self.sizes
        if tensor.dim() != len(names) or any(
            known.setdefault(key, size) != size
            for key, size in zip(names, tensor.shape, strict=True)
        ):
            actual = ", ".join(map(str, tensor.shape))
            wanted = (
                f"{key}={known[key]}" if key in known and key != "1" else key for key in names
            )
            raise self.error(f"{name} has shape ({actual}); expected ({', '.join(wanted)})")


def has_rank(tensor: object, rank: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == rank


def check_experts(call: Call, w13: Tensor, w2: Tensor, dtype: torch.dtype | None = None) -> None:
    call.floats("w2", w2, "E H I", dtype)
    call.sizes["2I"] = 2 * call.sizes["I"]
    call.floats("w13", w13, "E 2I H", w2.dtype)
