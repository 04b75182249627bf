"""The planned switches between paths, by token count and shape. They are no fallbacks."""

import sys

import torch

from corex_ops import support
from corex_ops.gdn_support import TUNED_TAPS, prefills_on_tensor_cores
from model_patches.rules.table import (
    ENGINE,
    FP8_LINEAR,
    FP8_MOE,
    GDN_PREFILL,
    GROUPED_GEMM,
    GROUPED_MOE,
    TILED_GATED,
    TILED_LINEAR,
    WEIGHT_GATHER,
    Path,
    Site,
)

# Measured on an H100: our tiles beat the weight stream from here, if they can fill the chip.
FEWEST_TILED_TOKENS, _FEWEST_TILED_OUTPUTS = 5, 8192
# From here FP8 tensor cores gain more than rounding the inputs costs.
FEWEST_FP8_TOKENS, FEWEST_FP8_MOE_TOKENS = 129, 513

_FEW_PORTABLE_TOKENS = 4
NO_LIMIT = sys.maxsize  # of tokens


def _tensor_core_tokens(site: Site) -> int:
    sizes = site.row, site.widths, site.top_k, site.formats
    return support.tensor_core_tokens(site.device, site.dtype, *sizes)


def is_chunked(site: Site) -> bool:
    sizes = site.key_size, site.value_size
    return site.taps == TUNED_TAPS and prefills_on_tensor_cores(site.device, site.dtype, *sizes)


def why_no_grouped_gemm(site: Site) -> str | None:
    if support.has_vector_kernels(site.device):
        return None
    sizes = site.row, *site.widths, *site.outputs
    reason = support.why_no_grouped_gemm(site.device, site.dtype, sizes, site.experts, site.formats)
    return reason or site.untuned_layout


def _why_no_tiled_projection(site: Site) -> str | None:
    if support.has_vector_kernels(site.device):
        return None
    # No library takes quantized weights, so our tiles serve them at any width.
    if sum(site.outputs) < _FEWEST_TILED_OUTPUTS and not site.formats:
        return f"under {_FEWEST_TILED_OUTPUTS} outputs"
    return "over two weights" if len(site.outputs) > 2 else why_no_grouped_gemm(site)


def few_tokens(site: Site) -> int:
    """Up to here, reading the weights once for each few tokens beats a GEMM."""
    if site.device.type == "cpu":
        return _FEW_PORTABLE_TOKENS
    if site.widths and not why_no_grouped_gemm(site):
        return support.MOST_DIRECT_TOKENS
    if sum(site.outputs) >= _FEWEST_TILED_OUTPUTS and not _why_no_tiled_projection(site):
        return FEWEST_TILED_TOKENS - 1
    return _tensor_core_tokens(site) or _FEW_PORTABLE_TOKENS


def most_tiled_tokens(site: Site) -> int:
    """Up to here our tiles beat the library's GEMM. None takes quantized weights."""
    if site.formats:
        return NO_LIMIT
    if site.device.type != "cpu":
        return 128 if sum(site.outputs) < 65536 else 64  # cuBLAS catches up sooner at an LM head
    kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(site.dtype)
    if f"amx_{kind}" in support.CPU_PRODUCTS:
        return 12
    # Without instructions for a 16-bit format, oneDNN is several times slower at any size.
    return 64 if kind is None or f"avx512_{kind}" in support.CPU_PRODUCTS else NO_LIMIT


def most_grouped_tokens(site: Site) -> int:
    """Up to here our grouped GEMM beats a library's GEMM for each expert."""
    if site.device.type != "cpu":
        return NO_LIMIT
    if support.has_vector_kernels(site.device):
        tokens_an_expert = most_tiled_tokens(site)
    else:
        # The portable kernels widen fp16 in software, and lose to the library at any group size.
        tokens_an_expert = 0 if site.dtype == torch.float16 else 2
    tokens = tokens_an_expert * site.experts // max(1, site.top_k)
    return min(max(few_tokens(site), tokens), NO_LIMIT)


def _over(most: int, site: Site) -> str | None:
    return f"over {most} tokens" if site.tokens > most else None


def why_slower(path: Path, site: Site) -> str | None:
    """The planned switches: why a later path suits this site better."""
    if path.few_tokens and site.tokens > (most := few_tokens(site)):
        is_tuned = site.device.type != "cuda" or _tensor_core_tokens(site)
        note = "" if is_tuned else " (no tensor-core kernel for this chip, dtype or shape)"
        return f"over {most} tokens{note}"
    if path is FP8_LINEAR or path is FP8_MOE:
        if not support.has_fp8_tensor_cores(site.device, site.dtype):
            return "no FP8 tensor cores for this chip or dtype"
        return why_slower(TILED_LINEAR if path is FP8_LINEAR else GROUPED_MOE, site)
    if path is GROUPED_MOE:
        return why_no_grouped_gemm(site) or _over(most_grouped_tokens(site), site)
    if path is TILED_LINEAR or path is TILED_GATED:
        return _why_no_tiled_projection(site) or _over(most_tiled_tokens(site), site)
    if path is GROUPED_GEMM and site.device.type == "cpu":
        return _over(most_grouped_tokens(site), site)
    if path is GROUPED_GEMM and site.engine_has_kernel:
        return why_no_grouped_gemm(site)
    if path is GDN_PREFILL and site.engine_has_kernel and not is_chunked(site):
        return "no tensor-core kernel for this chip, head size or convolution"
    return None


def is_on_offer(path: Path, site: Site) -> bool:
    """An op picks its tiles by itself, and only for many tokens."""
    has_vectors = support.has_vector_kernels(site.device)
    has_tiles = has_vectors or site.device.type == "cuda"
    if path is GROUPED_MOE:
        return has_tiles and site.tokens > min(few_tokens(site), support.MOST_DIRECT_TOKENS)
    if path is FP8_LINEAR or path is FP8_MOE:
        fewest = FEWEST_FP8_TOKENS if path is FP8_LINEAR else FEWEST_FP8_MOE_TOKENS
        return "fp8" in site.formats and site.device.type == "cuda" and site.tokens >= fewest
    if path is TILED_LINEAR or path is TILED_GATED:
        is_offered = path is TILED_LINEAR or bool(site.formats) or has_vectors
        return is_offered and has_tiles and site.tokens >= FEWEST_TILED_TOKENS
    if path is WEIGHT_GATHER:
        return not site.formats
    return path is not ENGINE or site.engine_has_kernel
