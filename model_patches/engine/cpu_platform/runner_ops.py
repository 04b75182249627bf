"""Registers our torch versions of the ops that vLLM's CPU runner finds on `torch.ops._C`."""

from collections.abc import Callable
from functools import cache

import torch

from model_patches.engine.cpu_platform import bookkeeping, sampling


def _leave_memory_unbound(numa_nodes: list[int]) -> None:
    """A CPU build pins the worker's memory to NUMA nodes here. Ours follows its unbound threads."""


# vLLM's name for each op, our function, and the arguments that it writes.
_OPS: dict[str, tuple[Callable[..., object], list[str]]] = {
    "init_cpu_memory_env": (_leave_memory_unbound, []),
    "gather_block_table_cpu": (bookkeeping.gather_block_table, ["out"]),
    "compute_slot_mapping_cpu": (bookkeeping.compute_slot_mapping, ["slots"]),
    "prepare_prefill_inputs_cpu": (bookkeeping.prepare_prefill_inputs, ["input_ids", "lookahead"]),
    "prepare_pos_seq_lens_cpu": (bookkeeping.prepare_pos_seq_lens, ["positions", "seq_lens"]),
    "prepare_mrope_positions_cpu": (bookkeeping.prepare_mrope_positions, ["positions"]),
    "combine_sampled_and_draft_tokens_cpu": (
        bookkeeping.combine_sampled_and_draft_tokens,
        ["input_ids"],
    ),
    "post_update_cpu": (
        bookkeeping.post_update,
        ["computed", "last_sampled", "output_counts", "token_ids", "total_lens"],
    ),
    "get_prompt_logprobs_token_ids_cpu": (bookkeeping.get_prompt_logprobs_token_ids, []),
    "gumbel_sample_cpu": (sampling.gumbel_sample, []),
    "apply_logit_bias_cpu": (sampling.apply_logit_bias, ["logits"]),
    "cpu_topk_topp_exact": (sampling.keep_top_k_top_p, ["logits"]),
    # Off x86 vLLM calls these.
    "cpu_topk_topp_sampling": (sampling.keep_top_k_top_p, ["logits"]),
    "cpu_topk_sampling": (sampling.keep_top_k, ["logits"]),
    "cpu_topp_sampling": (sampling.keep_top_p, ["logits"]),
}


@cache
def register_runner_ops() -> torch.library.Library:
    """Register the ops once. They last as long as the library, which the cache keeps alive."""
    library = torch.library.Library("_C", "FRAGMENT")
    for name, (function, written) in _OPS.items():
        library.define(name + torch.library.infer_schema(function, mutates_args=written))
        library.impl(name, function, "CompositeExplicitAutograd")
    return library
