"""Each generation of GPU with its defaults, and the evidence for them."""

from collections.abc import Iterable
from typing import NamedTuple

from corex_ops.support import Device, capability_of
from model_patches import flags


class Generation(NamedTuple):
    name: str
    since: tuple[int, int]  # a compute capability
    evidence: str
    # vLLM lays the weights out for its kernels, so the layers cannot be split between us.
    why_stock: str = ""
    attends: bool = False  # even where vLLM has a tuned kernel
    has_prompt_graphs: bool = False
    multiplies_fp4: bool = False


_NATIVE = Generation(
    "Data-centre Blackwell",
    (10, 0),
    "Only compiled. vLLM uses tensor-core instructions of these chips that we do not",
    why_stock="vLLM has native tensor-core kernels for this GPU, which ours lack",
    multiplies_fp4=True,
)
GENERATIONS = (
    Generation(
        "Turing",
        (7, 5),
        "Our portable kernels use no tensor cores, and a quantized weight is dequantized in each "
        "step of over 4 tokens. vLLM has Marlin",
        why_stock="vLLM has tensor-core kernels for this GPU, and ours begin with Ampere",
    ),
    Generation(
        "Ampere",
        (8, 0),
        "Its code was tested and timed on an H200. It leads Marlin for a few tokens, and trails it "
        "from 16 to 256",
    ),
    Generation(
        "Ada", (8, 9), "As for Ampere, in 4 bits. Its FP8 inputs cannot be timed on an H200"
    ),
    Generation(
        "Hopper",
        (9, 0),
        "Tested and timed on an H100 and an H200",
        attends=True,
        has_prompt_graphs=True,
    ),
    _NATIVE,
    Generation(
        "RTX Blackwell, DGX Spark",
        (12, 0),
        "Its code has passed all but nine op tests on an H200. Not timed",
        multiplies_fp4=True,
    ),
    _NATIVE._replace(name="Later chips", since=(13, 0), evidence="None"),
)
_UNKNOWN = Generation("", (0, 0), "")  # a CPU, or another vendor's card


def generation_with(capability: tuple[int, int]) -> Generation:
    return next((each for each in reversed(GENERATIONS) if each.since <= capability), _UNKNOWN)


def generation_of(device: Device) -> Generation:
    return generation_with(capability_of(device)) if device.type == "cuda" else _UNKNOWN


def are_unlike(capabilities: Iterable[tuple[int, int]]) -> bool:
    """Whether ranks on these would differ in their caches' layouts or in their collectives."""
    return len({(bool(g.why_stock), g.attends) for g in map(generation_with, capabilities)}) > 1


def why_chip_stays_stock(device: Device) -> str | None:
    reason = None if flags._COREX_ANY_GPU else generation_of(device).why_stock
    return f"{reason} (VLLM_COREX_ANY_GPU=1 runs ours)" if reason else None


def why_fp4_stays_stock(device: Device) -> str | None:
    """For the layers of a checkpoint that were calibrated for FP4 activations."""
    if not generation_of(device).multiplies_fp4:
        return None
    return "this GPU multiplies FP4 activations, and our kernels do not"
