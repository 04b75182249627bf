"""A typed function for each op in `torch.ops.corex`, and its fake."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from corex_ops._library import fake, kernels
from corex_ops._paddle import IS_PADDLE

_Function = TypeVar("_Function", bound=Callable[..., Any])


def op_like(reference: _Function, outputs: Callable[..., Any] = lambda *_: None) -> _Function:
    """The op with the name, arguments and docstring of `reference`. `outputs` is its fake."""
    name, signature = reference.__name__, inspect.signature(reference)
    fake(name)(outputs)

    @wraps(reference, assigned=("__name__", "__qualname__", "__doc__", "__annotations__"))
    def op(*arguments: Any, **options: Any) -> Any:
        if IS_PADDLE:  # which has no keywords or defaults
            (bound := signature.bind(*arguments, **options)).apply_defaults()
            arguments, options = bound.args, {}
        return getattr(kernels, name)(*arguments, **options)

    op.__module__ = "corex_ops"  # where pickle looks it up
    return cast(_Function, op)
