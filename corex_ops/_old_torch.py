"""What torch 2.1 lacks. Before 2.4 the ops have no fakes, and torch.compile cannot trace them."""

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_FAKES = hasattr(torch.library, "register_fake") and hasattr(torch, "compiler")
_LACKS_CPU_HALF_PRODUCTS = str(torch.__version__).startswith("2.1.")


def is_compiling() -> bool:
    return HAS_FAKES and torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which has no float16 on the CPU in 2.1."""
    if _LACKS_CPU_HALF_PRODUCTS and x.dtype == torch.float16 and x.device.type == "cpu":
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).half()
    return F.linear(x, weight, bias)
