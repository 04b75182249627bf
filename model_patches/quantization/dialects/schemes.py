"""The variants of each format that our kernels take, and the words for those that they lack."""

from collections.abc import Callable
from typing import Any

from corex_ops.formats import nvfp4
from model_patches.quantization.formats import BLOCK, GROUPS, Scheme


class Lacked(ValueError):
    """Names a variant that our kernels lack."""


def require(condition: object, variant: str) -> None:
    if not condition:
        raise Lacked(variant)


def read_scheme(method: str, reader: Callable[..., Scheme], *entries: Any) -> Scheme:
    try:
        return reader(*entries)
    except Lacked as variant:
        return Scheme("", lacked=f"our kernels lack {method} with {variant}")


def four_bits(layout: str, bits: Any, group: Any, symmetric: Any) -> Scheme:
    require(bits == 4, f"{bits}-bit weights")
    require(group not in (-1, None), "a scale for each channel")
    require(group in GROUPS, f"groups of {group}")
    return Scheme(layout, group, bool(symmetric))


def block_fp8(block: Any) -> Scheme:
    require(block in ([BLOCK, BLOCK], (BLOCK, BLOCK), "128x128"), f"blocks of {block}")
    return Scheme("fp8")


def nvfp4_scheme(group: Any, has_fp4_inputs: bool) -> Scheme:
    require(group == nvfp4.BLOCK, f"4-bit floats in groups of {group}")
    return Scheme("nvfp4", nvfp4.BLOCK, has_fp4_inputs=has_fp4_inputs)
