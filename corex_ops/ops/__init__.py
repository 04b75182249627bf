"""A typed function for each op in `torch.ops.corex`, and its fake."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from corex_ops._library import fake, kernels
from corex_ops._paddle import IS_PADDLE

_Function = TypeVar("_Function", bound=Callable[..., Any])


def published(wrapper: Callable[..., Any], module: str, name: str) -> Any:
    """Names `wrapper` for pickle, and gives it code of its own.

    torch.compile allows a code object eight traces, which all wrappers would otherwise share.
    """
    wrapper.__module__, wrapper.__name__, wrapper.__qualname__ = module, name, name
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


def op_like(reference: _Function, outputs: Callable[..., Any] = lambda *_: None) -> _Function:
    """The op with the name, arguments and docstring of `reference`. `outputs` is its fake."""
    name, signature = reference.__name__, inspect.signature(reference)
    fake(name)(outputs)

    @wraps(reference)
    def op(*arguments: Any, **options: Any) -> Any:
        if IS_PADDLE:  # which has no keywords or defaults
            (bound := signature.bind(*arguments, **options)).apply_defaults()
            arguments, options = bound.args, {}
        return getattr(kernels, name)(*arguments, **options)

    return published(op, "corex_ops", name)
