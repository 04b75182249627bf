"""CUDA and CPU kernels for Qwen3.5, as torch ops. `corex_ops.reference` has each in plain torch."""

from importlib import import_module
from types import ModuleType

from corex_ops.compat import MODULES
from corex_ops.ops.attention import qk_norm_rope
from corex_ops.ops.gdn import gdn_conv, gdn_decode, gdn_delta_rule
from corex_ops.ops.linear import linear, norm_linear, sigmoid_gate, silu_gate
from corex_ops.ops.moe import (
    experts_down,
    experts_up,
    fused_moe,
    norm_fused_moe,
    reduce_experts,
    topk_softmax,
)
from corex_ops.ops.norm import add_rms_norm, gated_rms_norm
from corex_ops.support import why_not

__all__ = [
    "add_rms_norm",
    "experts_down",
    "experts_up",
    "fused_moe",
    "gated_rms_norm",
    "gdn_conv",
    "gdn_decode",
    "gdn_delta_rule",
    "linear",
    "norm_fused_moe",
    "norm_linear",
    "qk_norm_rope",
    "reduce_experts",
    "sigmoid_gate",
    "silu_gate",
    "topk_softmax",
    "why_not",
]


def __getattr__(name: str) -> ModuleType:
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"corex_ops.compat.{name}")
