"""The GPUs on which vLLM keeps its own layers."""

from corex_ops.support import Device, capability_of
from model_patches import flags

# Consumer Blackwell multiplies with `mma`, as our kernels do.
_NEWEST_WITH_OUR_TENSOR_CORES, _CONSUMER_BLACKWELL = 9, 12


def why_chip_stays_stock(device: Device) -> str | None:
    """vLLM lays the weights out for its kernels, so the layers cannot be split between us."""
    if device.type != "cuda" or flags._COREX_ANY_GPU:
        return None
    major, minor = capability_of(device)
    if major <= _NEWEST_WITH_OUR_TENSOR_CORES or major == _CONSUMER_BLACKWELL:
        return None
    return (
        f"vLLM has native tensor-core kernels for this GPU ({major}.{minor}), which ours lack "
        "(VLLM_COREX_ANY_GPU=1 runs ours)"
    )


def why_fp4_stays_stock(device: Device) -> str | None:
    """For the layers of a checkpoint that were calibrated for FP4 activations."""
    if device.type != "cuda" or capability_of(device)[0] <= _NEWEST_WITH_OUR_TENSOR_CORES:
        return None
    return "this GPU multiplies FP4 activations, and our kernels do not"
