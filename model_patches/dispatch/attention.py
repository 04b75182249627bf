"""Whose attention backend serves our layers, as far as it can be said without vLLM."""

from collections.abc import Callable

import torch

from corex_ops.planner import why_attention_is_untuned
from corex_ops.support import Device, chip_of
from model_patches import flags
from model_patches.dispatch.chips import generation_of

_FLAG = flags.FLAGS["_USE_COREX_FUSED_PAGED_PREFILL"]


def why_engine_attends(
    device: Device,
    dtype: torch.dtype,
    head_size: int,
    engine_has_tuned_kernel: Callable[[], bool] = lambda: True,
) -> str | None:
    """Why attention stays on vLLM's backend, or None if ours takes it."""
    if device.type != "cuda":
        return None
    if not flags._USE_COREX_FUSED_PAGED_PREFILL:
        return f"{_FLAG.variable} is off"
    if _FLAG.from_environment() or flags._BATCH_INVARIANT:
        return None
    if reason := why_attention_is_untuned(device, dtype, head_size):
        return reason
    is_ahead = generation_of(device).attends and chip_of(device).has_wgmma  # and runs its own code
    if is_ahead or not engine_has_tuned_kernel():
        return None
    return f"ours is known to be as fast only on Hopper; {_FLAG.variable}=1 selects it"
