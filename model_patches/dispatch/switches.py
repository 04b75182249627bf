"""The planned switches between paths, by token count and shape. They are no fallbacks."""

from corex_ops import planner
from model_patches.dispatch.table import (
    APART,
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


def why_unchunked(site: Site) -> str | None:
    sizes = site.key_size, site.value_size, site.taps
    return planner.why_gdn_is_unchunked(site.device, site.dtype, *sizes)


def _over(most: int, site: Site) -> str | None:
    return f"over {most} tokens" if site.tokens > most else None


def _is_fp8(path: Path) -> bool:
    return path is FP8_LINEAR or path is FP8_MOE


def _is_gemm(path: Path) -> bool:
    return _is_fp8(path) or path is GROUPED_MOE or path is TILED_LINEAR or path is TILED_GATED


def why_slower(path: Path, site: Site) -> str | None:
    """Why a later path suits this site better."""
    switches = site.switches
    if path.few_tokens and (over := _over(switches.most_direct, site)):
        is_untuned = site.device.type == "cuda" and switches.why_portable
        return (
            f"{over} (no tensor-core kernel for this chip, dtype or shape)" if is_untuned else over
        )
    if _is_gemm(path) or (path is GROUPED_GEMM and site.engine_has_kernel):
        return switches.why_no_gemm or _over(switches.most_gemm, site)
    if path is GROUPED_GEMM:
        return _over(switches.most_gemm, site)
    if path is GDN_PREFILL and site.engine_has_kernel:
        return why_unchunked(site)
    return None


def is_on_offer(path: Path, site: Site) -> bool:
    """An op picks its GEMM by itself, and only for many tokens."""
    if _is_fp8(path):
        return site.tokens >= site.switches.fewest_fp8
    if _is_gemm(path):
        return site.switches.most_gemm > 0 and site.tokens > site.switches.most_direct
    if path is APART:  # so that one odd weight does not have the others dequantized
        is_wanted = site.is_joint and bool(site.formats)
        return is_wanted and planner.has_tensor_cores(site.device, site.dtype)
    if path is WEIGHT_GATHER:
        return not site.formats
    return path is not ENGINE or site.engine_has_kernel
