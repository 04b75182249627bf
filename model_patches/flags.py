"""The feature flags. Each is a boolean here, read at import from the variable VLLM + its name.

Layers look at them on every call, so a program may also assign to them. A CUDA graph keeps the
paths that it was captured with.
"""

import os
from typing import NamedTuple

_SPELLINGS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class Flag(NamedTuple):
    name: str
    default: bool
    meaning: str

    @property
    def variable(self) -> str:
        return f"VLLM{self.name}"

    def from_environment(self) -> bool | None:
        """The variable's value, or None if it is unset or empty."""
        text = os.environ.get(self.variable, "")
        if (word := text.strip().lower()) and word not in _SPELLINGS:
            raise ValueError(
                f"{self.variable} is {text!r}; expected one of {', '.join(_SPELLINGS)}"
            )
        return _SPELLINGS.get(word)


FLAGS: dict[str, Flag] = {}


def _flag(name: str, meaning: str, default: bool = True) -> bool:
    flag = FLAGS[name] = Flag(name, default, meaning)
    value = flag.from_environment()
    return default if value is None else value


_USE_COREX = _flag("_USE_COREX", "The whole plugin. Off: stock's model and kernels")
_COREX_STRICT = _flag("_COREX_STRICT", "A fallback is an error", default=False)
_COREX_REQUIRED = _flag(
    "_COREX_REQUIRED", "The engine does not start unless our layers run", default=False
)
_COREX_ANY_VLLM = _flag(
    "_COREX_ANY_VLLM", "The plugin also runs under an untested vLLM or torch", default=False
)
_COREX_ANY_GPU = _flag(
    "_COREX_ANY_GPU",
    "Our layers also run where vLLM has tensor-core kernels that we lack",
    default=False,
)
_BATCH_INVARIANT = _flag(
    "_BATCH_INVARIANT",
    "A token's bits do not depend on its batch. vLLM's own variable",
    default=False,
)

_USE_IX_FUSED_MOE = _flag("_USE_IX_FUSED_MOE", "The whole MoE block as one op")
_USE_COREX_MOE_TOPK_SOFTMAX = _flag("_USE_COREX_MOE_TOPK_SOFTMAX", "Routing")
_USE_COREX_MOE_DIRECT_ROUTED = _flag("_USE_COREX_MOE_DIRECT_ROUTED", "Experts for few tokens")
_USE_COREX_BATCHED_GEMM = _flag("_USE_COREX_BATCHED_GEMM", "Experts as a grouped GEMM")
_USE_COREX_MOE_INDEX_COMBINE = _flag(
    "_USE_COREX_MOE_INDEX_COMBINE", "Sorting routes by expert, for the grouped GEMM"
)
_USE_COREX_MOE_WEIGHT_GATHER = _flag(
    "_USE_COREX_MOE_WEIGHT_GATHER", "Copying the chosen experts' weights, for F.linear"
)
_USE_NAIVE_BATCHED_MOE = _flag(
    "_USE_NAIVE_BATCHED_MOE", "Every expert on every token, masked", default=False
)
_USE_COREX_MOE_EXACT_REDUCE = _flag("_USE_COREX_MOE_EXACT_REDUCE", "The ordered sum of experts")
_USE_COREX_GDN_CAUSAL_CONV = _flag("_USE_COREX_GDN_CAUSAL_CONV", "The GDN convolution")
_USE_COREX_GDN_PACKED_DECODE = _flag("_USE_COREX_GDN_PACKED_DECODE", "A GDN decode step as one op")
_USE_COREX_GDN_REPLAY = _flag(
    "_USE_COREX_GDN_REPLAY",
    "GDN states are written rarely, with a ring beside each. Unset: on a GPU. 1: on a CPU too",
)
_USE_COREX_GDN_BETA_DECAY = _flag(
    "_USE_COREX_GDN_BETA_DECAY", "The GDN gates, as an op of their own"
)
_USE_COREX_GDN_QK_MAP = _flag("_USE_COREX_GDN_QK_MAP", "GDN q and k for each value head, as an op")
_USE_COREX_GDN_CHUNK_RECURRENT = _flag("_USE_COREX_GDN_CHUNK_RECURRENT", "GDN prefill")
_USE_COREX_GDN_GATED_NORM = _flag("_USE_COREX_GDN_GATED_NORM", "The GDN gated norm")
_USE_COREX_ATTN_HEAD_RMS_NORM = _flag(
    "_USE_COREX_ATTN_HEAD_RMS_NORM", "The q/k norm with rotary embedding, and the output gate"
)
_USE_COREX_FUSED_PAGED_PREFILL = _flag(
    "_USE_COREX_FUSED_PAGED_PREFILL",
    "Attention over the paged cache. Unset: where it is as fast as vLLM's. 1: on any GPU",
)
_USE_COREX_PAGED_KV_GATHER = _flag("_USE_COREX_PAGED_KV_GATHER", "Gathering the cache for SDPA")
_USE_COREX_LINEAR = _flag(
    "_USE_COREX_LINEAR",
    "Projections and LM head for few tokens, and the layers' norms and activations",
)
_USE_COREX_DRAFT_HEAD = _flag(
    "_USE_COREX_DRAFT_HEAD", "MTP screens the vocabulary with a 4-bit copy of the LM head"
)
_USE_COREX_FP8_INPUTS = _flag(
    "_USE_COREX_FP8_INPUTS", "FP8 weights meet many tokens on FP8 tensor cores, which rounds those"
)
_USE_COREX_SAMPLER = _flag("_USE_COREX_SAMPLER", "Sampling, and the verification of drafts")
_USE_COREX_STEADY_STEPS = _flag(
    "_USE_COREX_STEADY_STEPS", "On a GPU, a decode step reuses the host's work on the last one"
)
_USE_COREX_PROMPT_GRAPHS = _flag(
    "_USE_COREX_PROMPT_GRAPHS", "On Hopper, CUDA graphs for prompts that the host would hold up"
)
