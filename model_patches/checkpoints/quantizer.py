"""Rounds random weights to the formats of the built-in quantized sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_patches.quantization import names
from model_patches.quantization.formats import BLOCK, Scheme
from model_patches.quantization.layouts import words
from model_patches.quantization.plan import Plan, split_name


def _block_fp8(weight: Tensor) -> dict[str, Tensor]:
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    values = (blocks / scales).to(torch.float8_e4m3fn).view(padded.shape)
    return {"weight": values[..., :rows, :columns], "weight_scale_inv": scales[..., 0, :, 0]}


def _symmetric_gptq(weight: Tensor, group: int) -> dict[str, Tensor]:
    *experts, _, columns = weight.shape
    groups = weight.float().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 7.5).to(weight.dtype)
    codes = (groups / scales[..., None]).round_().add_(8).clamp_(0, 15).byte().flatten(-2)
    return {
        "qweight": words(codes).mT,
        "scales": scales.mT,
        "qzeros": words(torch.full(scales.mT.shape, 7, dtype=torch.uint8)),  # 8, less one
        "g_idx": (torch.arange(columns, dtype=torch.int32) // group).expand(*experts, columns),
    }


def _tensors(weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    if scheme.layout != "fp8" and (scheme.layout != "gptq" or not scheme.symmetric):
        raise ValueError(f"random weights can be block FP8 or symmetric GPTQ, not {scheme}")
    tensors = (
        _symmetric_gptq(weight, scheme.group) if scheme.layout == "gptq" else _block_fp8(weight)
    )
    return {leaf: tensor.contiguous().cpu() for leaf, tensor in tensors.items()}


def quantize(name: str, weight: Tensor, plan: Plan) -> dict[str, Tensor]:
    """The checkpoint's tensors for a parameter of transformers', or none if it stays as it is."""
    module, _ = split_name(name)
    key = names.key_of(module)
    if not key or not names.shape_of(key, plan.text):
        return {}
    if weight.dim() == 2:
        scheme = plan.stored(key)
        tensors = _tensors(weight, scheme) if scheme else {}
        return {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}
    if not (scheme := plan.held(names.owner_of(key))):
        return {}
    experts, _, stack = module.rpartition(".")
    parts = names.STACKED.get(stack, (stack,))
    return {
        f"{experts}.{index}.{part}.{leaf}": tensor
        for part, rows in zip(parts, weight.chunk(len(parts), dim=1), strict=True)
        for leaf, stacked in _tensors(rows, scheme).items()
        for index, tensor in enumerate(stacked)
    }
