"""Rounds random weights to the formats of the built-in quantized sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops.formats import fp8, nvfp4
from model_patches.quantization import names
from model_patches.quantization.formats import BLOCK, Scheme
from model_patches.quantization.layouts import fp8_by_rows, words
from model_patches.quantization.plan import Plan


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


def _tensor_fp8(weight: Tensor) -> dict[str, Tensor]:
    values, scale = fp8_by_rows(weight.reshape(1, -1)).values()
    return {"weight": values.view(weight.shape), "weight_scale": scale[0, 0], **_input_scale()}


def _nvfp4(weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """With ModelOpt's names."""
    sizes = nvfp4.values_of(torch.arange(8, device=weight.device).byte(), torch.float32)[::2]
    blocks = weight.float().unflatten(-1, (-1, nvfp4.BLOCK))
    # One for all matrices: vLLM's kernels take those that it stacks to have the same.
    tensor_scale, largest = torch.tensor(1e-3), torch.finfo(fp8.DTYPE).max
    scales = (blocks.abs().amax(-1) / sizes[-1] / tensor_scale).clamp_(max=largest).to(fp8.DTYPE)
    ratios = (blocks / (scales.float() * tensor_scale)[..., None]).nan_to_num_().flatten(-2)
    codes = torch.bucketize(ratios.abs(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True).byte()
    packed = words(codes | (ratios < 0).byte() << 3).view(torch.uint8)
    inputs = _input_scale() if scheme.has_fp4_inputs else {}
    return {
        "weight": packed,
        "weight_scale": scales,
        "weight_scale_2": tensor_scale,
        **inputs,
    }


def _input_scale() -> dict[str, Tensor]:
    """vLLM's own layers round their inputs with it. In FP8 it leaves room up to 28."""
    return {"input_scale": torch.tensor(1 / 16)}


def quantize(name: str, weight: Tensor, plan: Plan) -> dict[str, Tensor]:
    """The checkpoint's tensors for a parameter, or none if it stays as it is."""
    module, _ = names.split_name(name)
    key = names.key_of(module)
    if not key or not names.shape_of(key, plan.text) or not (scheme := plan.stored(key)):
        return {}
    if scheme.layout == "fp8":
        parts = _block_fp8(weight)
    elif scheme.layout == "fp8_tensor":
        parts = _tensor_fp8(weight)
    elif scheme.layout == "nvfp4":
        parts = _nvfp4(weight, scheme)
    elif scheme.layout == "gptq" and scheme.symmetric:
        parts = _symmetric_gptq(weight, scheme.group)
    else:
        raise ValueError(f"random weights can be FP8, NVFP4 or symmetric GPTQ, not {scheme}")
    return {f"{module}.{leaf}": part.contiguous().cpu() for leaf, part in parts.items()}
