"""Rounds random weights to the formats of the built-in quantized sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_patches.quantization import names
from model_patches.quantization.formats import BLOCK
from model_patches.quantization.layouts import words
from model_patches.quantization.plan import Plan, split_name


def _block_fp8(weight: Tensor) -> dict[str, Tensor]:
    rows, columns = weight.shape
    padded = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    values = (blocks / scales).to(torch.float8_e4m3fn).view(padded.shape)
    return {"weight": values[:rows, :columns], "weight_scale_inv": scales[:, 0, :, 0]}


def _symmetric_gptq(weight: Tensor, group: int) -> dict[str, Tensor]:
    groups = weight.float().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 7.5).to(weight.dtype)
    codes = (groups / scales[..., None]).round_().add_(8).clamp_(0, 15).byte().flatten(-2)
    return {
        "qweight": words(codes).mT,
        "scales": scales.mT,
        "qzeros": words(torch.full(scales.mT.shape, 7, dtype=torch.uint8)),  # 8, less one
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group,
    }


def quantize(name: str, weight: Tensor, plan: Plan) -> dict[str, Tensor]:
    """The checkpoint's tensors for a parameter, or none if it stays as it is."""
    module, _ = split_name(name)
    key = names.key_of(module)
    if not key or not names.shape_of(key, plan.text) or not (scheme := plan.stored(key)):
        return {}
    if scheme.layout != "fp8" and (scheme.layout != "gptq" or not scheme.symmetric):
        raise ValueError(f"random weights can be block FP8 or symmetric GPTQ, not {scheme}")
    parts = _block_fp8(weight) if scheme.layout == "fp8" else _symmetric_gptq(weight, scheme.group)
    return {f"{module}.{leaf}": part.contiguous().cpu() for leaf, part in parts.items()}
