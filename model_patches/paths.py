"""The one table of paths, and the rule that picks among them."""

import logging
import sys
from collections import Counter
from typing import NamedTuple

import torch

from corex_ops import support
from corex_ops._library import LOAD_ERROR
from corex_ops.attention_support import why_attention_is_untuned
from corex_ops.gdn_support import TUNED_TAPS, prefills_on_tensor_cores
from model_patches import flags

# Only loggers under "vllm" reach vLLM's log. Without vLLM this is an ordinary logger.
logger = logging.getLogger("vllm.corex")


class FallbackError(RuntimeError):
    """A layer would have fallen back under VLLM_COREX_STRICT=1."""


class InvarianceError(ValueError):
    """Under VLLM_BATCH_INVARIANT=1 a step cannot take its one invariant path."""


class Site(NamedTuple):
    """All that a choice depends on."""

    device: torch.device
    dtype: torch.dtype
    tokens: int
    row: int = 0  # the length of a token's input; for attention, of a head
    experts: int = 0
    key_size: int = 0
    engine_has_kernel: bool = False
    top_k: int = 0
    widths: tuple[int, ...] = ()  # of the routed experts, then of the shared one
    value_size: int = 0
    outputs: tuple[int, ...] = ()  # of each projection
    has_checkpoints: bool = False
    taps: int = TUNED_TAPS  # of the GDN convolution
    formats: tuple[str, ...] = ()  # of the weights that are quantized


class Path(NamedTuple):
    name: str
    op: str | None = None  # the op that must accept the site
    flags: tuple[str, ...] = ()  # that must all be on
    few_tokens: bool = False


def _ours(op: str, *needed: str, few_tokens: bool = False) -> Path:
    return Path(f"corex.{op}", op, needed, few_tokens)


TORCH, LINEAR, ENGINE, STEPS = Path("torch"), Path("F.linear"), Path("vLLM"), Path("in steps")
DIRECT_ROUTED = Path(
    "corex.experts_up, experts_down", "experts_up", ("_USE_COREX_MOE_DIRECT_ROUTED",), True
)
GROUPED_GEMM = _ours("grouped_linear", "_USE_COREX_BATCHED_GEMM")
_WHOLE_MOE = (
    "_USE_IX_FUSED_MOE",
    "_USE_COREX_LINEAR",
    "_USE_COREX_MOE_TOPK_SOFTMAX",
    "_USE_COREX_MOE_EXACT_REDUCE",
)
DIRECT_MOE = _ours("fused_moe", *_WHOLE_MOE, *DIRECT_ROUTED.flags, few_tokens=True)
GROUPED_MOE = Path(
    "corex.fused_moe, grouped",
    "fused_moe",
    (*_WHOLE_MOE, *GROUPED_GEMM.flags, "_USE_COREX_MOE_INDEX_COMBINE"),
)
STREAMED_LINEAR = _ours("linear", "_USE_COREX_LINEAR", few_tokens=True)
TILED_LINEAR = Path("corex.linear, in tiles", "linear", STREAMED_LINEAR.flags)
TILED_GATED = TILED_LINEAR._replace(name="corex.linear, gated in tiles")
FP8_LINEAR, FP8_MOE = (
    Path(f"corex.{path.op}, FP8 inputs", path.op, (*path.flags, "_USE_COREX_FP8_INPUTS"))
    for path in (TILED_LINEAR, GROUPED_MOE)
)
WEIGHT_GATHER = Path(
    "corex.gather_rows + F.linear", "gather_rows", ("_USE_COREX_MOE_WEIGHT_GATHER",), True
)
EVERY_EXPERT = Path("every expert, masked", None, ("_USE_NAIVE_BATCHED_MOE",))
GDN_IN_PARTS = Path(
    "corex.gdn_gates, gdn_qk_map, gdn_recurrence",
    "gdn_recurrence",
    ("_USE_COREX_GDN_BETA_DECAY", "_USE_COREX_GDN_QK_MAP"),
)
GDN_PREFILL = _ours(
    "gdn_prefill",
    "_USE_COREX_GDN_CAUSAL_CONV",
    "_USE_COREX_GDN_CHUNK_RECURRENT",
    "_USE_COREX_GDN_GATED_NORM",
)
GDN_PREFILL_IN_STEPS = _ours("gdn_delta_rule", "_USE_COREX_GDN_CHUNK_RECURRENT")
_GDN_STEP = (
    "_USE_COREX_GDN_CAUSAL_CONV",
    "_USE_COREX_GDN_PACKED_DECODE",
    "_USE_COREX_GDN_GATED_NORM",
)
TENSOR_CORES = Path("its tensor-core kernel")  # passed over within an op, for the portable one
EXPERT_LOOP = Path("F.linear per expert")
PAGED_ATTENTION = _ours("paged_attention", "_USE_COREX_FUSED_PAGED_PREFILL")
GATHER_SDPA = Path("corex.gather_kv + SDPA", "gather_kv", ("_USE_COREX_PAGED_KV_GATHER",))

# For each step of a layer, its paths, best first. The last one takes anything.
PATHS: dict[str, tuple[Path, ...]] = {
    "projections": (STREAMED_LINEAR, FP8_LINEAR, TILED_LINEAR, LINEAR),
    "LM head": (STREAMED_LINEAR, TILED_LINEAR, LINEAR),
    "norm": (_ours("add_rms_norm", "_USE_COREX_LINEAR"), TORCH),
    "gate and up": (STREAMED_LINEAR, FP8_LINEAR, TILED_GATED, LINEAR),
    "activation": (_ours("silu_gate", "_USE_COREX_LINEAR"), TORCH),
    "MoE block": (DIRECT_MOE, FP8_MOE, GROUPED_MOE, STEPS),
    "routing": (_ours("topk_softmax", "_USE_COREX_MOE_TOPK_SOFTMAX"), TORCH),
    "experts": (DIRECT_ROUTED, GROUPED_GEMM, ENGINE, WEIGHT_GATHER, EVERY_EXPERT, EXPERT_LOOP),
    "sorting": (_ours("sort_routes", "_USE_COREX_MOE_INDEX_COMBINE"), TORCH),
    "reduction": (_ours("reduce_experts", "_USE_COREX_MOE_EXACT_REDUCE"), TORCH),
    "GDN block": (_ours("gdn_decode", *_GDN_STEP), STEPS),
    "GDN drafts": (_ours("gdn_verify", *_GDN_STEP), TORCH),
    "GDN convolution": (_ours("gdn_conv", "_USE_COREX_GDN_CAUSAL_CONV"), TORCH),
    "GDN decode": (_ours("gdn_delta_rule", "_USE_COREX_GDN_PACKED_DECODE"), GDN_IN_PARTS, TORCH),
    "GDN prefill": (GDN_PREFILL, ENGINE, GDN_PREFILL_IN_STEPS, TORCH),
    "GDN norm": (_ours("gated_rms_norm", "_USE_COREX_GDN_GATED_NORM"), TORCH),
    "q/k norm": (_ours("qk_norm_rope", "_USE_COREX_ATTN_HEAD_RMS_NORM"), TORCH),
    "attention": (PAGED_ATTENTION, ENGINE, GATHER_SDPA, TORCH),
    "output gate": (_ours("sigmoid_gate", "_USE_COREX_ATTN_HEAD_RMS_NORM"), TORCH),
}


def _invariant(path: Path, *more_flags: str) -> Path:
    return Path(f"{path.name}, invariant", path.op, path.flags + more_flags)


# Under VLLM_BATCH_INVARIANT a step has one path for every batch: this, or else its first.
_INVARIANT_PATHS = {
    **dict.fromkeys(("projections", "LM head", "gate and up"), _invariant(STREAMED_LINEAR)),
    "MoE block": _invariant(DIRECT_MOE, *GROUPED_MOE.flags),
    **dict.fromkeys(("GDN block", "GDN prefill"), _invariant(GDN_PREFILL, *_GDN_STEP)),
    "attention": _invariant(PAGED_ATTENTION),
}

# Measured on an H100: our tiles beat the weight stream from here, if they can fill the chip.
FEWEST_TILED_TOKENS, _FEWEST_TILED_OUTPUTS = 5, 8192
# From here FP8 tensor cores gain more than rounding the inputs costs.
FEWEST_FP8_TOKENS, FEWEST_FP8_MOE_TOKENS = 129, 513

_FEW_PORTABLE_TOKENS = 4
NO_LIMIT = sys.maxsize  # of tokens

_STEPS_WITH_WEIGHTS = ("projections", "LM head", "gate and up", "MoE block", "experts")

# How often each (step, path name) was chosen in this process. A graph counts once.
taken: Counter[tuple[str, str]] = Counter()
_reported: set[str] = set()


class PassedOver(NamedTuple):
    path: Path
    reason: str
    is_fallback: bool  # and not a planned switch, or a flag that the user turned off


def _tensor_core_tokens(site: Site) -> int:
    sizes = site.row, site.widths, site.top_k, site.formats
    return support.tensor_core_tokens(site.device, site.dtype, *sizes)


def _is_chunked(site: Site) -> bool:
    sizes = site.key_size, site.value_size
    return site.taps == TUNED_TAPS and prefills_on_tensor_cores(site.device, site.dtype, *sizes)


def _why_no_grouped_gemm(site: Site) -> str | None:
    if support.has_vector_kernels(site.device):
        return None
    sizes = site.row, *site.widths, *site.outputs
    return support.why_no_grouped_gemm(site.device, site.dtype, sizes, site.experts, site.formats)


def _why_no_tiled_projection(site: Site) -> str | None:
    if support.has_vector_kernels(site.device):
        return None
    # No library takes quantized weights, so our tiles serve them at any width.
    if sum(site.outputs) < _FEWEST_TILED_OUTPUTS and not site.formats:
        return f"under {_FEWEST_TILED_OUTPUTS} outputs"
    return "over two weights" if len(site.outputs) > 2 else _why_no_grouped_gemm(site)


def few_tokens(site: Site) -> int:
    """Up to here, reading the weights once for each few tokens beats a GEMM."""
    if site.device.type == "cpu":
        return _FEW_PORTABLE_TOKENS
    if site.widths and not _why_no_grouped_gemm(site):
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


def _why_slower(path: Path, site: Site) -> str | None:
    """The planned switches: why a later path suits this site better."""
    if path.few_tokens and site.tokens > (most := few_tokens(site)):
        is_tuned = site.device.type != "cuda" or _tensor_core_tokens(site)
        note = "" if is_tuned else " (no tensor-core kernel for this chip, dtype or shape)"
        return f"over {most} tokens{note}"
    if path is FP8_LINEAR or path is FP8_MOE:
        if not support.has_fp8_tensor_cores(site.device, site.dtype):
            return "no FP8 tensor cores for this chip or dtype"
        return _why_slower(TILED_LINEAR if path is FP8_LINEAR else GROUPED_MOE, site)
    if path is GROUPED_MOE:
        return _why_no_grouped_gemm(site) or _over(most_grouped_tokens(site), site)
    if path is TILED_LINEAR or path is TILED_GATED:
        return _why_no_tiled_projection(site) or _over(most_tiled_tokens(site), site)
    if path is GROUPED_GEMM and site.device.type == "cpu":
        return _over(most_grouped_tokens(site), site)
    if path is GROUPED_GEMM and site.engine_has_kernel:
        return _why_no_grouped_gemm(site)
    if path is GDN_PREFILL and site.engine_has_kernel and not _is_chunked(site):
        return "no tensor-core kernel for this chip, head size or convolution"
    return None


def _is_on_offer(path: Path, site: Site) -> bool:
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


def _untuned(path: Path, site: Site) -> list[PassedOver]:
    """The op still runs, so this is no fallback. It is slower, so the user must hear of it."""
    cause = None
    if path is PAGED_ATTENTION:
        cause = why_attention_is_untuned(site.device, site.dtype, site.row)
    elif path is GROUPED_GEMM and support.has_tensor_cores(site.device, site.dtype):
        cause = _why_no_grouped_gemm(site)
    elif path is GDN_PREFILL and support.has_tensor_cores(site.device, site.dtype):
        cause = None if _is_chunked(site) else "GDN needs heads of 128 and 4 taps for it"
    elif path.few_tokens and path is not WEIGHT_GATHER:
        sizes = site.row, site.widths, site.top_k, site.formats
        cause = support.why_shape_is_untuned(site.device, site.dtype, *sizes)
    if cause is None:
        return []
    return [PassedOver(TENSOR_CORES, f"the slower portable kernel runs, since {cause}", False)]


def _only_invariant_path(step: str, site: Site) -> tuple[Path, list[PassedOver]]:
    first = PATHS[step][0]
    path = _INVARIANT_PATHS.get(step, first)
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
    return PATHS[step][-1], passed


@support.run_while_tracing
def _report(what: str, reason: str, is_strict: bool) -> None:
    if is_strict:
        raise FallbackError(f"{what}: {reason}. VLLM_COREX_STRICT=1 makes this an error.")
    if reason not in _reported:
        _reported.add(reason)
        # Importing corex_ops has warned of a library that does not load.
        level = logging.INFO if reason == LOAD_ERROR else logging.WARNING
        logger.log(level, "corex-ops: %s: %s", what, reason)


def report_fallback(what: str, reason: str) -> None:
    """Warns once for each reason, or raises in strict mode."""
    # The flag is read out here, where torch.compile sees it and traces again if it changes.
    _report(what, reason, flags._COREX_STRICT)


@support.run_while_tracing
def count(step: str, name: str) -> None:
    taken[step, name] += 1


def name_of(step: str, path: Path, site: Site) -> str:
    """As the log and `taken` give it: with the formats of the weights that the step reads."""
    if site.formats and step in _STEPS_WITH_WEIGHTS:
        return f"{path.name} [{', '.join(site.formats)}]"
    return path.name


def choose(step: str, site: Site) -> Path:
    """The path that `step` takes now."""
    path, passed = explain(step, site)
    for miss in passed:
        if miss.is_fallback:
            report_fallback(f"{step} falls back to {path.name}", miss.reason)
        elif miss.path == TENSOR_CORES:
            _report(step, miss.reason, False)
    count(step, name_of(step, path, site))
    return path
