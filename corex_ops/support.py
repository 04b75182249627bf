"""Whether an op can take valid tensors, and if not, why."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from corex_ops import _library

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ROUTING_OPS = ("topk_softmax", "fused_moe", "norm_fused_moe")
_STATE_OPS = ("gdn_delta_rule", "gdn_decode", "gdn_recurrence")


def run_while_tracing(function: _Function) -> _Function:
    """torch.compile calls `function` as it traces, and keeps only the result.

    This is `torch.compiler.assume_constant_result`, which takes seconds to import the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def may_read_values(tensor: torch.Tensor) -> bool:
    """False while torch.compile traces, or a CUDA graph is captured."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@run_while_tracing
def _code_arch(device: torch.device) -> int:
    return _library.code_arch(_index(device))


@run_while_tracing
def _bytes_for_tokens(device: torch.device) -> int:
    """A tuned kernel keeps 64 KiB of its shared memory for weights and sums."""
    return _library.shared_bytes(_index(device)) - (64 << 10)


@run_while_tracing
def why_no_kernels(device: torch.device) -> str | None:
    """Why no op at all runs on `device`, or None if they do."""
    if _library.LOAD_ERROR:
        return _library.LOAD_ERROR
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    if not _library.CUDA_ARCHS:
        return "the kernel library was built without nvcc, so it has no CUDA kernels"
    arch = _code_arch(device)
    if arch < 0:
        return "the kernel library's CUDA runtime does not start; the driver may be too old for it"
    if arch == 0:
        chip = "{}.{}".format(*torch.cuda.get_device_capability(device))
        built = " ".join(_library.CUDA_ARCHS)
        return f"the kernel library was built for {built}; rebuild with COREX_CUDA_ARCHS={chip}"
    return None


def why_not(
    op: str, device: torch.device, dtype: torch.dtype, *, experts: int = 0, key_size: int = 0
) -> str | None:
    """Why the op named `op` cannot take activations of `dtype` on `device`, or None if it can.

    The number of experts and the size of a GDN key head are the only sizes with a limit.
    """
    if reason := why_no_kernels(device):
        return reason
    if dtype not in _DTYPES:
        return f"{op} takes bfloat16, float16 and float32, not {dtype}"
    limit = _library.MAX_GPU_ROW
    if device.type == "cuda" and op in _ROUTING_OPS and experts > limit:
        return f"on a GPU {op} takes at most {limit} experts, not {experts}"
    if device.type == "cuda" and op in _STATE_OPS and key_size > limit:
        return f"on a GPU {op} takes key heads of at most {limit}, not {key_size}"
    return None


def tensor_core_tokens(device: torch.device, dtype: torch.dtype, row: int) -> int:
    """How many tokens of `row` elements a tuned kernel takes in one pass over the weights.

    Zero where the portable kernel runs instead.
    """
    is_half = dtype in (torch.bfloat16, torch.float16)
    if device.type != "cuda" or not is_half or row % 32 != 0 or _code_arch(device) < 80:
        return 0
    return max(0, min(16, _bytes_for_tokens(device) // (2 * row + 128)))
