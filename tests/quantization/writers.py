"""Quantized checkpoints, each beside the plain weights that it stands for.

Nothing here uses the plugin's reading of a format. compressed-tensors rounds every matrix, gives
the plain weights back, and writes its own formats. vLLM's packers lay out GPTQ and AWQ.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, pack_cols, pack_rows

from tests.engine.variants import copy_with, weights_of

PROJECTIONS = r"layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)$"
EXPERTS = r"\.experts\."
GATES = ["mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]
_FP8 = {"num_bits": 8, "type": "float"}
FP8_CACHE = {**_FP8, "strategy": "tensor", "symmetric": True}
_BLOCKS = QuantizationArgs(**_FP8, strategy="block", block_structure=[128, 128])


class Writer(NamedTuple):
    section: dict  # the `quantization_config`
    pack: Callable  # from a matrix to its tensors by name, and the matrix that they stand for

    def listing(self, **entries):
        return self._replace(section=self.section | entries)


def _groups(group, symmetric):
    return QuantizationArgs(num_bits=4, strategy="group", group_size=group, symmetric=symmetric)


def _rounded(weight, args):
    """The library's state before and after it compresses `weight`, and the plain matrix."""
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
    # Exact in both half types, so that the twin is the same model whatever the engine's dtype.
    scales = scales if args.num_bits == 8 else scales.bfloat16().float()
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(_packing(args))
    packed = compressor.compress(state, scheme)
    return state, packed, compressor.decompress(packed, scheme)["weight"]


def _packing(args):
    return "float-quantized" if args.num_bits == 8 else "pack-quantized"


def _unsigned(weight, args):
    """Codes (K, N) and zero points from 0 to 15, and scales, as GPTQ and AWQ count them."""
    state, _, plain = _rounded(weight, args)
    codes = quantize(*state.values(), args, dtype=torch.int8)
    return codes.T + 8, state["weight_zero_point"].T + 8, state["weight_scale"].T.half(), plain


def fp8():
    def pack(weight):
        _, packed, plain = _rounded(weight, _BLOCKS)
        return {"weight": packed["weight"], "weight_scale_inv": packed["weight_scale"]}, plain

    section = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return Writer({"quant_method": "fp8", **section}, pack)


def gptq(group=128, symmetric=True, version="gptq"):
    def pack(weight):
        codes, zeros, scales, plain = _unsigned(weight, _groups(group, symmetric))
        qzeros = pack_cols(zeros, 4, *zeros.shape)
        return {
            "qweight": pack_rows(codes, 4, *codes.shape),
            "qzeros": qzeros - 0x11111111 if version == "gptq" else qzeros,
            "scales": scales,
            "g_idx": torch.arange(len(codes), dtype=torch.int32) // group,
        }, plain

    section = {"bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
    return Writer({"quant_method": "gptq", "checkpoint_format": version, **section}, pack)


def awq(group=128):
    def pack(weight):
        codes, zeros, scales, plain = _unsigned(weight, _groups(group, symmetric=False))
        qweight, qzeros = (awq_pack(part, 4, *part.shape) for part in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, plain

    section = {"bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return Writer({"quant_method": "awq", **section}, pack)


def compressed(group, symmetric=True):
    return _compressed(_groups(group, symmetric))


def compressed_fp8():
    return _compressed(_BLOCKS, QuantizationArgs(**_FP8, group_size=128, dynamic=True))


def compressed_fp8_by_channel():
    """A variant that our kernels lack."""
    inputs = QuantizationArgs(**_FP8, strategy="token", dynamic=True)
    return _compressed(QuantizationArgs(**_FP8, strategy="channel"), inputs)


def _compressed(args, inputs=None):
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=inputs)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=_packing(args),
        quantization_status="compressed",
        ignore=["lm_head", *(f"re:.*{gate}$" for gate in GATES), "re:.*conv1d", "re:.*visual.*"],
    )
    return Writer(config.model_dump(mode="json"), lambda weight: _rounded(weight, args)[1:])


def quantize_weights(weights, writer, modules=PROJECTIONS):
    """The tensors of the checkpoint and of its twin. Those that match `modules` are quantized."""
    packed, plain, generator = {}, dict(weights), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if weight.dim() != 2 or "visual" in name or not re.search(modules, module):
            packed[name] = weight
            continue
        # Random weights would give every block nearly the same scale.
        gains = 0.4 + torch.rand([-(-size // 128) for size in weight.shape], generator=generator)
        gains = torch.kron(gains, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        tensors, plain[name] = writer.pack(weight.float() * gains)
        packed |= {f"{module}.{leaf}": tensor.contiguous() for leaf, tensor in tensors.items()}
    return packed, plain


def write_quantized(source, root, writer, modules=PROJECTIONS, extra=None):
    """The checkpoint's folder and its twin's. The first also gets the tensors in `extra`."""
    packed, plain = quantize_weights(weights_of(source), writer, modules)
    packed |= extra or {}
    folder = copy_with(source, root / "quantized", packed, quantization_config=writer.section)
    return folder, copy_with(source, root / "dequantized", plain)
