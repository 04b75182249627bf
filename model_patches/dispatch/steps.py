"""Which path a step takes, and which of the better ones count as a fallback."""

from typing import NamedTuple

from corex_ops import planner, support
from model_patches import flags
from model_patches.dispatch.table import (
    APART,
    ATTENTION_DECODE,
    ATTENTION_PREFILL,
    ENGINE,
    FP8_LINEAR,
    FP8_MOE,
    GDN_PREFILL,
    GDN_PREFILL_IN_STEPS,
    GROUPED_GEMM,
    GROUPED_MOE,
    INVARIANT_PATHS,
    LINEAR,
    PAGED_ATTENTION,
    PATHS,
    TENSOR_CORES,
    TILED_GATED,
    TILED_LINEAR,
    WEIGHT_GATHER,
    Path,
    Site,
)

_OPS_WITH_WEIGHTS = ("linear", "fused_moe", "experts_up", "grouped_linear")
_GDN_LAYERS = ("gdn_prefill", "gdn_decode", "gdn_verify", "gdn_replay")
_FP8 = FP8_LINEAR, FP8_MOE
_GEMMS = *_FP8, GROUPED_MOE, TILED_LINEAR, TILED_GATED


class InvarianceError(ValueError):
    """Under VLLM_BATCH_INVARIANT=1 a step cannot take its one invariant path."""


class PassedOver(NamedTuple):
    path: Path
    reason: str
    is_fallback: bool  # and not a planned switch, or a flag that the user turned off


def why_unchunked(site: Site) -> str | None:
    sizes = site.key_size, site.value_size, site.taps
    return planner.why_gdn_is_unchunked(site.device, site.dtype, *sizes)


def _over(most: int, site: Site) -> str | None:
    return f"over {most} tokens" if site.tokens > most else None


def _why_slower(path: Path, site: Site) -> str | None:
    """Why a later path suits this site better. That is a planned switch, and no fallback."""
    switches = site.switches
    if path.few_tokens and (over := _over(switches.most_direct, site)):
        is_untuned = site.device.type == "cuda" and switches.why_portable
        return (
            f"{over} (no tensor-core kernel for this chip, dtype or shape)" if is_untuned else over
        )
    if path in _GEMMS or (path is GROUPED_GEMM and site.engine_has_kernel):
        return switches.why_no_gemm or _over(switches.most_gemm, site)
    if path is GROUPED_GEMM:
        return _over(switches.most_gemm, site)
    if path is GDN_PREFILL and site.engine_has_kernel:
        return why_unchunked(site)
    return None


def _is_on_offer(path: Path, site: Site) -> bool:
    """An op picks its GEMM by itself, and only for many tokens."""
    if path in _FP8:
        return site.tokens >= site.switches.fewest_fp8
    if path in _GEMMS:
        return site.switches.most_gemm > 0 and site.tokens > site.switches.most_direct
    if path.few_tokens and site.switches.most_direct == 0:
        return False
    if path is APART:  # so that one odd weight does not have the others dequantized
        is_wanted = site.is_joint and bool(site.formats)
        return is_wanted and planner.has_tensor_cores(site.device, site.dtype)
    if path is WEIGHT_GATHER:
        return not site.formats
    return path is not ENGINE or site.engine_has_kernel


def _pass_over(path: Path, site: Site) -> PassedOver | None:
    for name in path.flags:
        if not getattr(flags, name) or not flags._USE_COREX:
            return PassedOver(
                path, f"VLLM{name if flags._USE_COREX else '_USE_COREX'} is off", False
            )
    if slower := _why_slower(path, site):
        return PassedOver(path, slower, False)
    if path is GDN_PREFILL_IN_STEPS and site.has_checkpoints:
        return PassedOver(path, "gdn_delta_rule writes no checkpoints", True)
    if path.op is None:
        return None
    reason = support.why_not(
        path.op, site.device, site.dtype, experts=site.experts, key_size=site.key_size
    )
    return PassedOver(path, reason, True) if reason else None


def _why_portable(path: Path, site: Site) -> str | None:
    if path is PAGED_ATTENTION or path is ATTENTION_DECODE or path is ATTENTION_PREFILL:
        return planner.why_attention_is_untuned(site.device, site.dtype, site.row)
    if path.op not in (*_GDN_LAYERS, *_OPS_WITH_WEIGHTS):
        return None
    if site.device.type == "cpu":
        return site.switches.why_portable
    if not planner.has_tensor_cores(site.device, site.dtype):
        return None  # There is no tuned kernel to miss.
    if path.op in _GDN_LAYERS:
        return why_unchunked(site)
    return site.switches.why_portable if path.few_tokens else site.switches.why_no_gemm


def portable_since(cause: str) -> str:
    return f"the slower portable kernel runs, since {cause}"


def _untuned(path: Path, site: Site) -> list[PassedOver]:
    """The op still runs, so this is no fallback. It is slower, so the user must hear of it."""
    if not (cause := _why_portable(path, site)):
        return []
    return [PassedOver(TENSOR_CORES, portable_since(cause), False)]


def _dequantized(site: Site) -> list[PassedOver]:
    """Likewise where a shape or a layout costs a quantized weight its tuned kernels."""
    cause = site.formats and flags._USE_COREX_LINEAR and site.switches.why_no_gemm
    if not cause or not planner.has_tensor_cores(site.device, site.dtype):
        return []
    return [PassedOver(TENSOR_CORES, f"a weight is dequantized in each step, since {cause}", False)]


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
        if not _is_on_offer(path, site):
            continue
        miss = _pass_over(path, site)
        if miss is None:
            return path, passed + _untuned(path, site)
        passed.append(miss)
    last = PATHS[step][-1]
    return last, passed + (_dequantized(site) if last is LINEAR else [])
