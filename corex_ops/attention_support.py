"""Which of paged_attention's kernels a model gets on a GPU."""

import torch

from corex_ops import support

_TUNED_HEAD_SIZES = (128, 256)  # as in kernels/attention/tensor_cores.cu


def why_attention_is_untuned(
    device: torch.device, dtype: torch.dtype, head_size: int
) -> str | None:
    """Why a GPU runs the portable kernel over a cache in vLLM's layout, or None."""
    if device.type != "cuda":
        return None
    if not support.has_tensor_cores(device, dtype):
        return "attention on tensor cores needs bfloat16 or float16, and Ampere or later"
    if head_size not in _TUNED_HEAD_SIZES:
        return f"attention on tensor cores needs heads of 128 or 256, not {head_size}"
    return None


def has_warpgroup_prefill(device: torch.device) -> bool:
    """Whether `device` is a Hopper GPU that runs its own code."""
    return support._code_arch(device) == 90 and torch.cuda.get_device_capability(device)[0] == 9
