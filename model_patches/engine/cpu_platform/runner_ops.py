"""Registers our torch versions of the ops that vLLM's CPU runner finds on `torch.ops._C`."""

from collections.abc import Callable
from functools import cache

import torch

from model_patches.engine.cpu_platform import bookkeeping, sampling


def _leave_memory_unbound(numa_nodes: list[int]) -> None:
    """A CPU build pins the worker's memory to NUMA nodes here. Ours follows its unbound threads."""


# The arguments that each writes. vLLM's name for the op is the function's, and `_cpu`.
_WRITTEN: dict[Callable[..., object], str] = {
    bookkeeping.gather_block_table: "out",
    bookkeeping.compute_slot_mapping: "slots",
    bookkeeping.prepare_prefill_inputs: "input_ids lookahead",
    bookkeeping.prepare_pos_seq_lens: "positions seq_lens",
    bookkeeping.prepare_mrope_positions: "positions",
    bookkeeping.combine_sampled_and_draft_tokens: "input_ids",
    bookkeeping.post_update: "computed last_sampled output_counts token_ids total_lens",
    bookkeeping.get_prompt_logprobs_token_ids: "",
    sampling.gumbel_sample: "",
    sampling.apply_logit_bias: "logits",
}
_OPS: dict[str, tuple[Callable[..., object], str]] = {
    **{f"{function.__name__}_cpu": (function, names) for function, names in _WRITTEN.items()},
    "init_cpu_memory_env": (_leave_memory_unbound, ""),
    "cpu_topk_topp_exact": (sampling.keep_top_k_top_p, "logits"),
    # Off x86 vLLM calls these.
    "cpu_topk_topp_sampling": (sampling.keep_top_k_top_p, "logits"),
    "cpu_topk_sampling": (sampling.keep_top_k, "logits"),
    "cpu_topp_sampling": (sampling.keep_top_p, "logits"),
}


@cache
def register_runner_ops() -> torch.library.Library:
    """Register the ops once. They last as long as the library, which the cache keeps alive."""
    library = torch.library.Library("_C", "FRAGMENT")
    for name, (function, written) in _OPS.items():
        library.define(name + torch.library.infer_schema(function, mutates_args=written.split()))
        library.impl(name, function, "CompositeExplicitAutograd")
    return library
