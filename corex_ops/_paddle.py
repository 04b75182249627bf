"""How Paddle's torch-compat mode differs from torch. docs/paddle.md lists it for users."""

import re
from collections.abc import Callable
from typing import Any

import torch

IS_PADDLE = torch.Tensor.__module__.startswith("paddle")
REBUILD = "Rebuild it against this Paddle: COREX_FRAMEWORK=paddle "


def _as_torch_raises(op: str, error: RuntimeError) -> Exception:
    """Paddle turns every C++ exception into a RuntimeError, behind words of its own."""
    if refusal := re.search(r"corex(::\w+)?: .*", str(error)):
        return ValueError(refusal[0])
    if unfit := re.search(r"Cannot convert argument (\d+) from (\w+)", str(error)):
        return ValueError(f"corex::{op}: argument {unfit[1]} cannot be {unfit[2]}")
    return error


class Kernels:
    """Stands for `torch.ops.corex`. Callers pass every argument, since Paddle has no defaults."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        function = getattr(torch.ops.corex, op)

        def call(*arguments: Any) -> Any:
            try:
                return function(*[list(a) if isinstance(a, tuple) else a for a in arguments])
            except RuntimeError as error:
                raise _as_torch_raises(op, error) from None

        return vars(self).setdefault(op, call)
