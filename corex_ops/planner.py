"""Asks the library's planner, which also picks the kernel of each call. See kernels/planner/."""

import operator
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corex_ops import _library
from corex_ops._old_torch import is_compiling
from corex_ops.formats import QuantizedWeight, Weight
from corex_ops.support import Device, chip_of, has_vector_kernels, run_while_tracing

NO_LIMIT = sys.maxsize  # of tokens
# A GDN checkpoint lies a multiple of this many tokens into its sequence.
CHECKPOINT_ALIGNMENT = int(_library.ask("chunk") or 1)
_ADDRESS_BITS = 255  # those that any alignment looks at
_CPU_INFO = Path("/proc/cpuinfo")
CPU_FEATURES = set(_CPU_INFO.read_text().partition("\n\n")[0].split() if _CPU_INFO.exists() else ())


class Matrix(NamedTuple):
    """A weight, as far as the planner looks at it. By default it is as freshly allocated."""

    shape: tuple[int, ...]  # (N, K) or (E, N, K)
    format: str = "plain"
    strides: tuple[int, ...] = ()  # of its values
    # The values' address, then for the scales and the zeros, whether they are dense, and theirs.
    places: tuple[int, ...] = (0, 1, 0, 1, 0)


class Switches(NamedTuple):
    """The token counts at which a layer's best kernel changes, as in planner/switches.h."""

    most_direct: int = NO_LIMIT
    most_gemm: int = NO_LIMIT
    fewest_fp8: int = NO_LIMIT
    why_portable: str = ""
    why_no_gemm: str = ""


def _constants(numbers: Sequence[int]) -> tuple[int, ...]:
    """torch.compile then traces anew for other values."""
    return tuple([operator.index(n) for n in numbers]) if is_compiling() else tuple(numbers)


def _place(part: Tensor | None, is_traced: bool) -> tuple[int, int]:
    if part is None:
        return 1, 0
    return int(part.is_contiguous()), 0 if is_traced else part.data_ptr() & _ADDRESS_BITS


def describe(weight: Weight) -> Matrix:
    """An eager step does this for every weight."""
    is_traced = is_compiling()  # A trace has no addresses.
    if isinstance(weight, QuantizedWeight):
        values, name = weight.values, weight.format
        parts = _place(weight.scales, is_traced) + _place(weight.zeros, is_traced)
    else:
        values, name, parts = weight, "plain", (1, 0, 1, 0)
    if is_traced:
        return Matrix(_constants(weight.shape), name, _constants(values.stride()), (0, *parts))
    return Matrix(weight.shape, name, values.stride(), (values.data_ptr() & _ADDRESS_BITS, *parts))


def _ask(topic: str, device: Device, dtype: torch.dtype, *words: Any) -> str | None:
    head = topic, *chip_of(device), str(dtype).removeprefix("torch.")
    return _library.ask(" ".join(map(str, (*head, *words))))


@lru_cache(maxsize=1024)
def _why(topic: str, device: Device, dtype: torch.dtype, *sizes: int) -> str | None:
    answer = _ask(topic, device, dtype, *sizes)
    return _library.LOAD_ERROR if answer is None else answer or None


@run_while_tracing
def _why_now(topic: str, device: Device, dtype: torch.dtype, sizes: tuple[int, ...]) -> str | None:
    return _why(topic, device, dtype, *sizes)


def has_tensor_cores(device: Device, dtype: torch.dtype) -> bool:
    return _why_now("tensor_cores", device, dtype, ()) is None


def why_attention_is_untuned(device: Device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why a GPU runs the portable kernel over a cache in vLLM's layout, or None."""
    on_gpu = device.type == "cuda"
    return _why_now("attention", device, dtype, _constants([head_size])) if on_gpu else None


def why_gdn_is_unchunked(
    device: Device, dtype: torch.dtype, key_size: int, value_size: int, taps: int = 0
) -> str | None:
    """Why a prefill goes token by token on the portable kernels, or None. 0 is no convolution."""
    return _why_now("gdn", device, dtype, _constants([key_size, value_size, taps]))


def _library_products(dtype: torch.dtype) -> int:
    """As LibraryProducts, in planner/switches.h."""
    kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if f"amx_{kind}" in CPU_FEATURES:
        return 2
    return int(kind is None or (kind == "bf16" and "avx512_bf16" in CPU_FEATURES))


@lru_cache(maxsize=4096)
def _plan(
    device: Device, dtype: torch.dtype, weights: tuple[Matrix, ...], *layer: int
) -> tuple[Any, ...]:
    words: list[Any] = [int(device.type == "cpu"), *layer, len(weights)]
    for shape, name, strides, places in weights:
        words += name, len(shape), *shape, len(strides), *strides, *places
    if (answer := _ask("switches", device, dtype, *words)) is None:
        return ()  # The op will say what is wrong.
    *counts, why_portable, why_no_gemm = answer.split("\n")
    return *map(int, counts), why_portable, why_no_gemm


@run_while_tracing
def _switches(
    device: Device, dtype: torch.dtype, weights: tuple[Matrix, ...], gated: bool, top_k: int
) -> tuple[Any, ...]:
    cpu = int(has_vector_kernels(device)), _library_products(dtype)
    return _plan(device, dtype, weights, *cpu, int(gated), top_k)


def switches(
    device: Device,
    dtype: torch.dtype,
    weights: Sequence[Matrix],
    gated: bool = False,
    top_k: int = 0,
) -> Switches:
    """For projections. With `top_k`, for w13 and w2, then any router and shared expert."""
    return Switches(*_switches(device, dtype, tuple(weights), gated, operator.index(top_k)))
