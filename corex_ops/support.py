"""Whether an op can take valid tensors, and if not, why."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from corex_ops import _library
from corex_ops._old_torch import is_compiling
from corex_ops.quantized import QuantizedWeight, Weight, parts_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ROUTING_OPS = ("topk_softmax", "fused_moe", "norm_fused_moe")
_STATE_OPS = ("gdn_delta_rule", "gdn_decode", "gdn_prefill", "gdn_recurrence", "gdn_verify")
_WIDEST_TUNED_EXPERT = 13000  # as in experts_up_sm80.cu
_MOST_GROUPS = 1024  # as in grouped_gemm_sm80.cu
MOST_DIRECT_TOKENS = 4  # as in fused_moe.h
_ELEMENTS_A_STEP = {"fp8": 64, "int4": 128}  # of the weight stream; 32 for plain weights
_ALIGNMENT = 16  # bytes, as in view.h
_TWO_FORMATS = "one op has both FP8 and 4-bit weights"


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


def has_vector_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and _library.INSTRUCTION_SET != "portable"


def _cpu_features() -> set[str]:
    info = Path("/proc/cpuinfo")
    return set(info.read_text().partition("\n\n")[0].split()) if info.is_file() else set()


# What oneDNN multiplies without widening.
CPU_PRODUCTS = frozenset(_cpu_features() & {"amx_bf16", "amx_fp16", "avx512_bf16"})


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.bfloat16, torch.float16)
    return device.type == "cuda" and is_half and _code_arch(device) >= 80


def has_fp8_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    return has_tensor_cores(device, dtype) and _code_arch(device) >= 89


def _row_bytes(row: int) -> int:
    """Of a half precision row in shared memory, with its padding."""
    return 2 * row + 128


def why_shape_is_untuned(
    device: torch.device,
    dtype: torch.dtype,
    row: int,
    widths: tuple[int, ...] = (),
    top_k: int = 0,
    formats: tuple[str, ...] = (),
) -> str | None:
    """Why sizes alone keep a projection or experts off the tensor-core kernels, or None.

    `row` is the input's length. `widths` are the routed experts' and then the shared expert's.
    """
    if not has_tensor_cores(device, dtype):
        return None
    if len(formats) > 1:
        return _TWO_FORMATS
    step = _ELEMENTS_A_STEP[formats[0]] if formats else 32
    if any(size % step != 0 for size in (row, *widths)):
        return f"a weight's row length is not a multiple of {step}"
    needed = _row_bytes(row)
    if widths:
        if widths[0] > _WIDEST_TUNED_EXPERT:
            return f"the experts are wider than {_WIDEST_TUNED_EXPERT}"
        # The down projection holds a row for each route, and an eighth as much for its products.
        routes = top_k + len(widths) - 1
        needed = max(needed, routes * _row_bytes(max(widths)) * 9 // 8)
    if needed > _bytes_for_tokens(device):
        return "one token's activations do not fit in this chip's shared memory"
    return None


def _starts_aligned(tensor: torch.Tensor, alignment: int = _ALIGNMENT) -> bool:
    return is_compiling() or tensor.data_ptr() % alignment == 0  # A trace has no addresses.


def _has_aligned_rows(values: torch.Tensor) -> bool:
    unit = _ALIGNMENT // values.element_size()
    for size, stride in zip(values.shape, values.stride()[:-1], strict=False):
        if size > 1 and stride % unit != 0:
            return False
    return _starts_aligned(values)


def _why_scales_are_untuned(weight: QuantizedWeight) -> str | None:
    scales, zeros = weight.scales, weight.zeros
    if not scales.is_contiguous() or (zeros is not None and not zeros.is_contiguous()):
        return "a weight's scales or zero points are not contiguous"
    if weight.format == "fp8":
        return None
    if weight.values.shape[-2] % 8 != 0:
        return "a 4-bit weight's rows do not come in eights"
    if not _starts_aligned(scales) or (zeros is not None and not _starts_aligned(zeros, 4)):
        return "a weight's scales or zero points are not aligned"
    return None


def why_layout_is_untuned(weights: Sequence[Weight]) -> str | None:
    """Why the way that a weight lies in memory keeps it off the tuned kernels, or None."""
    for weight in weights:
        values = parts_of(weight)[0]
        if values.stride(-1) != 1:
            return "a weight's rows are not contiguous"
        if not values.is_cuda:
            continue
        if not _has_aligned_rows(values):
            return f"a weight's rows are not aligned to {_ALIGNMENT} bytes"
        if isinstance(weight, QuantizedWeight) and (reason := _why_scales_are_untuned(weight)):
            return reason
    return None


def tensor_core_tokens(
    device: torch.device,
    dtype: torch.dtype,
    row: int,
    widths: tuple[int, ...] = (),
    top_k: int = 0,
    formats: tuple[str, ...] = (),
) -> int:
    """How many tokens a tuned kernel takes in one pass over the weights.

    Zero where the portable kernel runs instead.
    """
    if not has_tensor_cores(device, dtype) or why_shape_is_untuned(
        device, dtype, row, widths, top_k, formats
    ):
        return 0
    # Tokens share few experts, so splitting them over launches costs the experts little.
    return 16 if widths else min(16, _bytes_for_tokens(device) // _row_bytes(row))


def why_no_grouped_gemm(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    groups: int = 1,
    formats: tuple[str, ...] = (),
) -> str | None:
    """Why weights with rows and columns of `sizes` miss the GEMM for many tokens, or None."""
    if not has_tensor_cores(device, dtype):
        return "no tensor-core kernel for this chip or dtype"
    if len(formats) > 1:
        return _TWO_FORMATS
    unit = 16 if "fp8" in formats else 8
    if any(size % unit != 0 for size in sizes):
        return f"a weight's size is not a multiple of {unit}"
    return f"there are over {_MOST_GROUPS} experts" if groups > _MOST_GROUPS else None
