"""Which engines sample with our op, and which of their requests."""

from typing import Any

import numpy as np
import vllm

from corex_ops.sampling import MOST_TOKENS
from model_patches import flags

_STOCK_PROCESSORS = 3  # bias, penalties and bad words
_FLAG_IS_OFF = "VLLM_USE_COREX_SAMPLER is off"


def why_op_cannot_draw(stock: Any) -> str | None:
    """For vLLM's sampler of either platform."""
    if stock.use_fp64_gumbel:
        return "noise is drawn in float64"
    if stock.req_states.vocab_size > MOST_TOKENS:
        return f"there are over {MOST_TOKENS} tokens"
    return None


def why_not_our_sampler(config: Any, stock: Any) -> str | None:
    """`stock` is the sampler that vLLM has built."""
    if vllm.__version__.startswith("0.35."):
        return "ours needs vLLM 0.36"
    drafting = config.speculative_config
    method = drafting.rejection_sample_method if drafting else "standard"
    conditions = {
        _FLAG_IS_OFF: not flags._USE_COREX_SAMPLER,
        "watermarking is on": config.watermark_config,
        "sampling is sharded by batch": config.parallel_config.enable_batch_sharded_sampling,
        f"drafts are verified by the {method} method": method not in ("standard", "synthetic"),
        "drafts have a FLy window": drafting and drafting.fly_window_size,
        "there are custom logits processors": len(stock.logits_processors) > _STOCK_PROCESSORS,
        "sampling masks are returned": stock.return_sampling_mask,
    }
    reasons = (reason for reason, holds in conditions.items() if holds)
    return next(reasons, None) or why_op_cannot_draw(stock)


def why_logits_are_gathered(config: Any, sampler: Any, own: range) -> str | None:
    """In every step. `own` is this rank's part of the vocabulary."""
    conditions = {
        "LoRA is on": config.lora_config,
        "the config masks tokens": config.model_config.masked_token_ids,
        "NaN logits are counted": sampler.compute_nans,
        "a rank has none of the vocabulary, or all": len(own) in (0, sampler.req_states.vocab_size),
        "a rank's tokens start at no multiple of 32": own.start % 32,
    }
    return next((reason for reason, holds in conditions.items() if holds), None)


def requests_left_to_vllm(sampler: Any, slots: np.ndarray) -> dict[str, np.ndarray]:
    """For each reason that holds, which of `slots` it holds for."""
    thinking, traces = sampler.thinking_budget_state, sampler.trace_replay_state
    found = {} if flags._USE_COREX_SAMPLER else {_FLAG_IS_OFF: np.ones(len(slots), bool)}
    if thinking.enabled:
        found["they have a thinking budget"] = thinking.use_thinking_budget[slots]
    if traces:
        found["they replay a trace"] = traces.trace_len.np[slots] > 0
    return {reason: requests for reason, requests in found.items() if requests.any()}


def may_refuse_requests(sampler: Any) -> bool:
    return bool(sampler.thinking_budget_state.enabled or sampler.trace_replay_state)
