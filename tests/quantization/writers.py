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

from model_patches.checkpoints.sizes import mixed_nvfp4
from tests.engine.variants import copy_with, weights_of

PROJECTIONS = r"layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)$"
EXPERTS = r"\.experts\."
GATES = ["mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]
_FP8 = {"num_bits": 8, "type": "float"}
FP8_CACHE = {**_FP8, "strategy": "tensor", "symmetric": True}
_BLOCKS = QuantizationArgs(**_FP8, strategy="block", block_structure=[128, 128])
_ROWS, _TENSOR = (QuantizationArgs(**_FP8, strategy=kind) for kind in ("channel", "tensor"))
_NVFP4 = QuantizationArgs(
    num_bits=4,
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype=torch.float8_e4m3fn,
)
WITH_HEAD = rf"{PROJECTIONS}|lm_head"


class Writer(NamedTuple):
    section: dict  # the `quantization_config`
    pack: Callable  # from a matrix to its tensors by name, and the matrix that they stand for

    others: tuple = ()  # patterns of modules, each with a `pack` of its own

    def listing(self, **entries):
        return self._replace(section=self.section | entries)


def _groups(group, symmetric):
    return QuantizationArgs(num_bits=4, strategy="group", group_size=group, symmetric=symmetric)


def _rounded(weight, args, is_alike=False):
    """The library's state before and after it compresses `weight`, and the plain matrix."""
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    rows = len(weight) if args.strategy == "tensor" else rows
    tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    whole = {}
    if args.strategy == "tensor_group":
        # A power of two, so that dividing by it is exact. It differs from matrix to matrix.
        divisor = (448 * 6 / weight.abs().max()).log2().floor() - weight.argmax() % 4
        whole = {
            "weight_global_scale": torch.tensor([1024.0]) if is_alike else divisor.exp2().view(1)
        }
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, *whole.values())
    scales = scales[0] if args.strategy == "tensor" else scales
    # Exact in both half types, so that the twin is the same model whatever the engine's dtype.
    scales = scales if args.num_bits == 8 else scales.bfloat16().float()
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros} | whole
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(_packing(args))
    packed = compressor.compress(state, scheme)
    return state, packed, compressor.decompress(packed, scheme)["weight"].float()


def _packing(args):
    if args.num_bits == 8:
        return "float-quantized"
    return "nvfp4-pack-quantized" if args.type == "float" else "pack-quantized"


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
    inputs = QuantizationArgs(**_FP8, strategy="token", dynamic=True)
    return _compressed(_ROWS, inputs)


def lacked_for(writer, *targets):
    """These modules also quantize their outputs, which our kernels do not."""
    (group,) = writer.section["config_groups"].values()
    lacked = group | {"targets": list(targets), "output_activations": group["input_activations"]}
    return writer.listing(config_groups={"group_0": group, "group_1": lacked}, ignore=[])


def compressed_nvfp4():
    return _compressed(_NVFP4)


def compressed_mixed():
    """As unsloth writes it: the groups overlap, and FP8 takes the second layer's MLP."""
    in_fp8 = [r"re:.*attn\.\w*(_proj|qkv|z)$", "re:.*lm_head", r"re:.*layers\.1\.mlp\..*_proj$"]
    writers = {compressed_nvfp4: [r"re:.*mlp\..*_proj$"], compressed_fp8_by_channel: in_fp8}
    groups = {
        make.__name__: make().section["config_groups"]["group_0"] | {"targets": targets}
        for make, targets in writers.items()
    }
    others = tuple((target[3:], compressed_fp8_by_channel().pack) for target in in_fp8)
    writer = compressed_nvfp4()._replace(others=others)
    return writer.listing(config_groups=groups, format="mixed-precision", ignore=[])


def _by_tensor(weight):
    _, packed, plain = _rounded(weight, _TENSOR)
    scales = {"weight_scale": packed["weight_scale"][0], "input_scale": torch.tensor(1 / 16)}
    return {"weight": packed["weight"], **scales}, plain


def static_fp8():
    return Writer({"quant_method": "fp8", "activation_scheme": "static"}, _by_tensor)


def fp8_by_channel():
    return Writer(
        {"quant_method": "fp8", "activation_scheme": "dynamic"}, compressed_fp8_by_channel().pack
    )


def modelopt_blocks():
    def pack(weight):
        _, packed, plain = _rounded(weight, _BLOCKS)
        scales = packed["weight_scale"][:, None, :, None]
        return {"weight": packed["weight"], "weight_scale": scales}, plain

    return Writer({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, pack)


def modelopt_nvfp4(is_alike=False):
    """vLLM's own kernels need the tensor scales of the matrices that it stacks to be alike."""

    def pack(weight):
        _, packed, plain = _rounded(weight, _NVFP4, is_alike)
        factor = 1.125 if is_alike else 1 + weight.argmin() % 64 / 256  # no power of two
        return {
            "weight": packed["weight_packed"],
            "weight_scale": packed["weight_scale"],
            "weight_scale_2": factor / packed["weight_global_scale"][0],
            "input_scale": torch.tensor(1 / 16),
        }, plain * factor

    ignore = ["lm_head", *(f"*{gate}" for gate in GATES), "model.visual*", "mtp*"]
    section = {"quant_algo": "NVFP4", "group_size": 16, "ignore": ignore}
    return Writer({"quant_method": "modelopt", **section}, pack)


def modelopt_mixed(config, is_alike=False):
    """As NVIDIA writes it. Its modules are `WITH_HEAD`."""
    return Writer(mixed_nvfp4(config), modelopt_nvfp4(is_alike).pack, ((r".*attn\.", _by_tensor),))


def auto_round(writer, packing):
    plain = {f".*{gate}$": {"bits": 16, "data_type": "fp"} for gate in GATES}
    section = {name: writer.section[name] for name in ("bits", "group_size")}
    section |= {"sym": writer.section.get("sym", False), "data_type": "int", "extra_config": plain}
    section |= {"packing_format": packing, "block_name_to_quantize": "model.layers"}
    return Writer({"quant_method": "auto-round", **section}, writer.pack)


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
        pack = next((own for rule, own in writer.others if re.match(rule, module)), writer.pack)
        tensors, plain[name] = pack(weight.float() * gains)
        packed |= {f"{module}.{leaf}": tensor.contiguous() for leaf, tensor in tensors.items()}
    return packed, plain


def write_quantized(source, root, writer, modules=PROJECTIONS, extra=None):
    """The checkpoint's folder and its twin's. The first also gets the tensors in `extra`."""
    packed, plain = quantize_weights(weights_of(source), writer, modules)
    packed |= extra or {}
    folder = copy_with(source, root / "quantized", packed, quantization_config=writer.section)
    return folder, copy_with(source, root / "dequantized", plain)
