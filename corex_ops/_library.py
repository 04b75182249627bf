"""Loads the compiled kernels, and keeps the reason if they do not load."""

import ctypes
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from corex_ops import _paddle
from corex_ops._old_torch import HAS_FAKES

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATH = Path(os.environ.get("COREX_LIBRARY") or Path(__file__).with_name("libcorex.so"))


def _load() -> tuple[ctypes.CDLL | None, str | None]:
    if not PATH.is_file():
        return None, f"the kernel library {PATH} does not exist"
    try:
        # torch hides the loader's message, which names the cause.
        handle = ctypes.CDLL(str(PATH))
        handle.corex_cuda_archs.restype = ctypes.c_char_p
        handle.corex_instruction_sets.restype = ctypes.c_char_p
        handle.corex_plan.restype = ctypes.c_char_p
        handle.corex_listen_for_untuned.restype = None
        torch.ops.load_library(str(PATH))
    except (OSError, AttributeError) as error:
        return None, f"the kernel library does not load under torch {torch.__version__}: {error}"
    return handle, None


_handle, LOAD_ERROR = _load()
_INSTALL = "pip install --no-build-isolation --no-deps --force-reinstall ."
REMEDY = (_paddle.REBUILD if _paddle.IS_PADDLE else "Rebuild it against this torch: ") + _INSTALL
if LOAD_ERROR:
    warnings.warn(f"corex_ops: {LOAD_ERROR}. {REMEDY}", RuntimeWarning, stacklevel=2)

CUDA_ARCHS: tuple[str, ...] = tuple(_handle.corex_cuda_archs().decode().split()) if _handle else ()
MAX_GPU_ROW: int = _handle.corex_max_gpu_scratch_floats() if _handle else 0
INSTRUCTION_SETS: tuple[str, ...] = (  # that this CPU has, best first
    tuple(_handle.corex_instruction_sets().decode().split()) if _handle else ("portable",)
)
INSTRUCTION_SET = os.environ.get("COREX_CPU_ISA", "").strip().lower() or INSTRUCTION_SETS[0]
if _handle and not _handle.corex_use_instruction_set(INSTRUCTION_SET.encode()):
    raise ValueError(
        f"COREX_CPU_ISA is {INSTRUCTION_SET!r}; expected one that this CPU has: "
        + ", ".join(INSTRUCTION_SETS)
    )


class _Missing:
    def __getattr__(self, op: str) -> NoReturn:
        raise RuntimeError(f"corex_ops.{op} cannot run: {LOAD_ERROR}. {REMEDY}")


_loaded = _paddle.Kernels() if _paddle.IS_PADDLE else torch.ops.corex
kernels: Any = _Missing() if LOAD_ERROR else _loaded


def describe_chip(index: int) -> tuple[int, ...]:
    """The fields of `Chip`, in kernels/common/device.h."""
    numbers = (ctypes.c_int * 5)()
    if _handle:
        _handle.corex_describe_chip(index, numbers)
    return tuple(numbers)


def ask(question: str) -> str | None:
    """The planner's answer. None without a library, or if the question makes no sense."""
    answer = _handle.corex_plan(question.encode()) if _handle else None
    return None if answer is None else answer.decode()


_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_listeners: list[Any] = []  # The library holds only an address.


def listen_for_untuned(listener: Callable[[str], None]) -> None:
    """From now on, a GDN op tells `listener` why its tuned GPU kernel cannot take its tensors."""
    if _handle and not LOAD_ERROR:
        _listeners.append(_Listener(lambda why: listener(why.decode())))
        _handle.corex_listen_for_untuned(_listeners[-1])


def _refuse_stale_library(op: str) -> None:
    global LOAD_ERROR
    LOAD_ERROR = f"the kernel library {PATH} is from another version: it lacks the op {op}"
    warnings.warn(f"corex_ops: {LOAD_ERROR}. {REMEDY}", RuntimeWarning, stacklevel=3)


def _require_one_device(op: str, arguments: Sequence[Any]) -> None:
    """One tensor on `meta` sends a call of real tensors to the fake, which computes nothing."""
    first, parameters = None, getattr(torch.ops.corex, op).default._schema.arguments
    for parameter, value in zip(parameters, arguments, strict=False):
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if isinstance(tensor, torch.Tensor) and tensor.device != (
                first := first or tensor.device
            ):
                raise ValueError(
                    f"corex::{op}: {parameter.name} is on {tensor.device}; expected {first}, like "
                    "the first argument"
                )


def fake(op: str) -> Callable[[_Function], _Function]:
    """Registers the function that gives an op's output shapes while tracing."""

    def register(function: _Function) -> _Function:
        def checked(*arguments: Any) -> Any:
            _require_one_device(op, arguments)
            return function(*arguments)

        if _handle and hasattr(torch.ops.corex, op):
            if HAS_FAKES:
                torch.library.register_fake(f"corex::{op}", checked)
        elif not LOAD_ERROR:
            _refuse_stale_library(op)
        return function

    return register
