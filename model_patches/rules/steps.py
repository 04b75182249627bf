"""Which path a step takes, and which of the better ones count as a fallback."""

from typing import NamedTuple

from corex_ops import support
from corex_ops.attention_support import why_attention_is_untuned
from model_patches import flags
from model_patches.rules.switches import is_chunked, is_on_offer, why_no_grouped_gemm, why_slower
from model_patches.rules.table import (
    ATTENTION_DECODE,
    GDN_PREFILL,
    GDN_PREFILL_IN_STEPS,
    GROUPED_GEMM,
    INVARIANT_PATHS,
    PAGED_ATTENTION,
    PATHS,
    TENSOR_CORES,
    WEIGHT_GATHER,
    Path,
    Site,
)

_OPS_WITH_WEIGHTS = ("linear", "fused_moe", "experts_up", "grouped_linear")


class InvarianceError(ValueError):
    """Under VLLM_BATCH_INVARIANT=1 a step cannot take its one invariant path."""


class PassedOver(NamedTuple):
    path: Path
    reason: str
    is_fallback: bool  # and not a planned switch, or a flag that the user turned off


def _pass_over(path: Path, site: Site) -> PassedOver | None:
    for name in path.flags:
        if not getattr(flags, name) or not flags._USE_COREX:
            return PassedOver(
                path, f"VLLM{name if flags._USE_COREX else '_USE_COREX'} is off", False
            )
    if slower := why_slower(path, site):
        return PassedOver(path, slower, False)
    if path is GDN_PREFILL_IN_STEPS and site.has_checkpoints:
        return PassedOver(path, "gdn_delta_rule writes no checkpoints", True)
    if path.op is None:
        return None
    reason = support.why_not(
        path.op, site.device, site.dtype, experts=site.experts, key_size=site.key_size
    )
    return PassedOver(path, reason, True) if reason else None


def _has_tuned_kernels(site: Site) -> bool:
    device = site.device
    return support.has_vector_kernels(device) or support.has_tensor_cores(device, site.dtype)


def _untuned(path: Path, site: Site) -> list[PassedOver]:
    """The op still runs, so this is no fallback. It is slower, so the user must hear of it."""
    cause = None
    if path is PAGED_ATTENTION or path is ATTENTION_DECODE:
        cause = why_attention_is_untuned(site.device, site.dtype, site.row)
    elif path is GROUPED_GEMM and support.has_tensor_cores(site.device, site.dtype):
        cause = why_no_grouped_gemm(site)
    elif path is GDN_PREFILL and support.has_tensor_cores(site.device, site.dtype):
        cause = None if is_chunked(site) else "GDN needs heads of 128 and 4 taps for it"
    elif path.few_tokens and path is not WEIGHT_GATHER:
        sizes = site.row, site.widths, site.top_k, site.formats
        cause = support.why_shape_is_untuned(site.device, site.dtype, *sizes)
    if cause is None and path.op in _OPS_WITH_WEIGHTS and _has_tuned_kernels(site):
        cause = site.untuned_layout
    if cause is None:
        return []
    return [PassedOver(TENSOR_CORES, f"the slower portable kernel runs, since {cause}", False)]


def _only_invariant_path(step: str, site: Site) -> tuple[Path, list[PassedOver]]:
    first = PATHS[step][0]
    path = INVARIANT_PATHS.get(step, first)
    if miss := _pass_over(path, site):
        raise InvarianceError(
            f"VLLM_BATCH_INVARIANT needs {path.name} for {step}, but {miss.reason}"
        )
    return path, _untuned(first, site)


def explain(step: str, site: Site) -> tuple[Path, list[PassedOver]]:
    """The path that `step` takes, and why it takes none of the better ones."""
    if flags._BATCH_INVARIANT:
        return _only_invariant_path(step, site)
    passed: list[PassedOver] = []
    for path in PATHS[step][:-1]:
        if not is_on_offer(path, site):
            continue
        miss = _pass_over(path, site)
        if miss is None:
            return path, passed + _untuned(path, site)
        passed.append(miss)
    return PATHS[step][-1], passed
