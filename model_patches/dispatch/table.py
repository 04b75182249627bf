"""The one table of paths: the steps of a layer, and the ways to run each."""

from typing import NamedTuple

import torch

from corex_ops.planner import Switches
from corex_ops.support import Device


class Site(NamedTuple):
    """All that a choice depends on."""

    device: Device
    dtype: torch.dtype
    tokens: int
    row: int = 0  # the length of a token's input; for attention, of a head
    engine_has_kernel: bool = False
    # Of a step with weights:
    switches: Switches = Switches()
    formats: tuple[str, ...] = ()  # of those that are quantized
    is_joint: bool = False  # it has several, which could each take an op of their own
    experts: int = 0
    # Of GDN:
    key_size: int = 0
    value_size: int = 0
    taps: int = 0
    has_checkpoints: bool = False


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
APART = Path("each weight apart", None, STREAMED_LINEAR.flags)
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
GDN_REPLAY = _ours("gdn_replay", "_USE_COREX_GDN_REPLAY", *_GDN_STEP)
TENSOR_CORES = Path("its tensor-core kernel")  # passed over within an op, for the portable one
EXPERT_LOOP = Path("F.linear per expert")
PAGED_ATTENTION = _ours("paged_attention", "_USE_COREX_FUSED_PAGED_PREFILL")
ATTENTION_DECODE = _ours(
    "attention_decode", "_USE_COREX_ATTN_HEAD_RMS_NORM", *PAGED_ATTENTION.flags
)
ATTENTION_PREFILL = _ours("attention_prefill", *ATTENTION_DECODE.flags)
GATHER_SDPA = Path("corex.gather_kv + SDPA", "gather_kv", ("_USE_COREX_PAGED_KV_GATHER",))
SAMPLE = _ours("sample", "_USE_COREX_SAMPLER")  # of no layer: engine/sampling/ has its rules

# For each step of a layer, its paths, best first. The last one takes anything.
PATHS: dict[str, tuple[Path, ...]] = {
    "projections": (STREAMED_LINEAR, FP8_LINEAR, TILED_LINEAR, APART, LINEAR),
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
    "GDN rings": (GDN_REPLAY, TORCH),
    "GDN settling": (_ours("gdn_settle", "_USE_COREX_GDN_REPLAY"), TORCH),
    "GDN convolution": (_ours("gdn_conv", "_USE_COREX_GDN_CAUSAL_CONV"), TORCH),
    "GDN decode": (_ours("gdn_delta_rule", "_USE_COREX_GDN_PACKED_DECODE"), GDN_IN_PARTS, TORCH),
    "GDN prefill": (GDN_PREFILL, ENGINE, GDN_PREFILL_IN_STEPS, TORCH),
    "GDN norm": (_ours("gated_rms_norm", "_USE_COREX_GDN_GATED_NORM"), TORCH),
    "attention decode": (ATTENTION_DECODE, STEPS),
    "attention prefill": (ATTENTION_PREFILL, STEPS),
    "q/k norm": (_ours("qk_norm_rope", "_USE_COREX_ATTN_HEAD_RMS_NORM"), TORCH),
    "attention": (PAGED_ATTENTION, ENGINE, GATHER_SDPA, TORCH),
    "output gate": (_ours("sigmoid_gate", "_USE_COREX_ATTN_HEAD_RMS_NORM"), TORCH),
}


def _invariant(path: Path, *more_flags: str) -> Path:
    return Path(f"{path.name}, invariant", path.op, path.flags + more_flags)


# Under VLLM_BATCH_INVARIANT a step has one path for every batch: this, or else its first.
INVARIANT_PATHS = {
    **dict.fromkeys(("projections", "LM head", "gate and up"), _invariant(STREAMED_LINEAR)),
    "MoE block": _invariant(DIRECT_MOE, *GROUPED_MOE.flags),
    **dict.fromkeys(("GDN block", "GDN prefill"), _invariant(GDN_PREFILL, *_GDN_STEP)),
    **dict.fromkeys(("attention decode", "attention prefill"), STEPS),
    "attention": _invariant(PAGED_ATTENTION),
}
