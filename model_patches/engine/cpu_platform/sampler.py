"""Has vLLM's CPU sampler draw its tokens with `corex_ops.sample`. Its other steps stay."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.cpu.sampler import CPUSampler

import corex_ops
from corex_ops.support import why_no_kernels
from model_patches import flags, log, paths
from model_patches.dispatch.table import SAMPLE
from model_patches.engine import patches
from model_patches.engine.sampling.rules import why_op_cannot_draw


def _draw(sampler: Any, logits: Tensor, *batch: Any, **named: Any) -> tuple[Tensor, Tensor]:
    """The tokens, and the logits that they were drawn from. Temperature is already in those."""
    if not (flags._USE_COREX and flags._USE_COREX_SAMPLER):
        return CPUSampler._sample_random(sampler, logits, *batch, **named)
    slots, _, positions, *_ = batch
    paths.count("sampling", SAMPLE.name)
    states = sampler.sampling_states
    settings = corex_ops.pack_settings(
        corex_ops.SamplingSettings(
            temperature=float(states.temperature_np[slot] != 0),
            top_p=float(states.top_p_np[slot]),
            top_k=int(states.top_k_np[slot]),
            seed=int(states.seeds_np[slot]),
        )
        for slot in slots.tolist()
    )
    is_read = sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES or sampler.return_sampling_mask
    processed = logits.new_empty(logits.shape, dtype=torch.float32) if is_read else None
    rows = torch.arange(len(logits))
    tokens = corex_ops.sample(logits, settings, rows, positions, processed=processed)[-1]
    return tokens, logits if processed is None else processed


def draw_with_our_op(sampler: Any) -> None:
    """`sampler` is None on a rank that samples nothing."""
    if sampler is None or why_no_kernels(torch.device("cpu")):
        return
    reason = why_op_cannot_draw(sampler) if type(sampler) is CPUSampler else "watermarking is on"
    if reason:
        log.say_once(f"vLLM's sampler runs: {reason}")
    else:
        patches.CPU_DRAW.install(partial(_draw, sampler), on=sampler)
