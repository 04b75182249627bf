"""Whether an op can take valid tensors, and if not, why."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from corex_ops import _library
from corex_ops._old_torch import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ROUTING_OPS = ("topk_softmax", "fused_moe", "norm_fused_moe")
_STATE_OPS = (
    "gdn_delta_rule",
    "gdn_decode",
    "gdn_prefill",
    "gdn_recurrence",
    "gdn_replay",
    "gdn_verify",
)


class Chip(NamedTuple):
    code_arch: int = 0  # of the code that runs on it, such as 90: 0 if none does, -1 if CUDA fails
    multiprocessors: int = 0
    shared_bytes_per_block: int = 0
    shared_bytes_per_multiprocessor: int = 0
    has_wgmma: int = 0


KNOWN_CHIPS = {
    int(line.split()[0]): Chip(*map(int, line.split()))
    for line in (_library.ask("chips") or "").splitlines()
}


class AbsentGpu(NamedTuple):
    """Stands for a device where one is only asked about: a card that runs its own code."""

    capability: int  # a key of KNOWN_CHIPS

    @property
    def type(self) -> str:
        return "cuda"

    def __str__(self) -> str:
        return f"a GPU of compute capability {self.capability / 10}"


Device: TypeAlias = "torch.device | AbsentGpu"  # In Paddle, torch.device is no class.


def run_while_tracing(function: _Function) -> _Function:
    """torch.compile calls `function` as it traces, and keeps only the result.

    This is `torch.compiler.assume_constant_result`, which takes seconds to import the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def may_read_values(tensor: torch.Tensor) -> bool:
    """False while torch.compile traces, or a CUDA graph is captured."""
    if is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def chip_of(device: Device) -> Chip:
    if isinstance(device, AbsentGpu):
        return KNOWN_CHIPS[device.capability]
    if device.type != "cuda":
        return Chip()
    index = torch.cuda.current_device() if device.index is None else device.index
    return Chip(*_library.describe_chip(index))


def capability_of(gpu: Device) -> tuple[int, int]:
    if isinstance(gpu, AbsentGpu):
        return divmod(gpu.capability, 10)
    return torch.cuda.get_device_capability(gpu)


@run_while_tracing
def why_no_kernels(device: Device) -> str | None:
    """Why no op at all runs on `device`, or None if they do."""
    if _library.LOAD_ERROR:
        return _library.LOAD_ERROR
    if device.type == "cpu" or isinstance(device, AbsentGpu):
        return None
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    if not _library.CUDA_ARCHS:
        return "the kernel library was built without nvcc, so it has no CUDA kernels"
    arch = chip_of(device).code_arch
    if arch < 0:
        return "the kernel library's CUDA runtime does not start; the driver may be too old for it"
    if arch == 0:
        chip = "{}.{}".format(*torch.cuda.get_device_capability(device))
        built = " ".join(_library.CUDA_ARCHS)
        return f"the kernel library was built for {built}; rebuild with COREX_CUDA_ARCHS={chip}"
    return None


def why_not(
    op: str, device: Device, dtype: torch.dtype, *, experts: int = 0, key_size: int = 0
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


def has_vector_kernels(device: Device) -> bool:
    return device.type == "cpu" and _library.INSTRUCTION_SET != "portable"
