"""Writes samples.safetensors: one matrix as each format's own library packs it.

The suite does not depend on these libraries, which are large and patch transformers. Run this
where gptqmodel 7.7.0, autoawq 0.2.9 and transformers are installed.
"""

from pathlib import Path
from types import SimpleNamespace

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

ROWS, COLUMNS, GROUP = 32, 96, 32


def four_bits():
    """The matrix lies on the grid, so no library rounds it. The zero points include 0 and 15."""
    codes = torch.randint(16, (ROWS, COLUMNS // GROUP, GROUP))
    zeros = torch.randint(16, (ROWS, COLUMNS // GROUP))
    scales = torch.randint(1, 64, zeros.shape) / 1024
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    plain = {"plain": linear.weight.data}

    awq = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    yield "awq", awq.state_dict() | plain
    gptq = TorchLinear(4, GROUP, sym=False, desc_act=False, in_features=COLUMNS, out_features=ROWS)
    gptq.pack(linear, scales, zeros.float(), torch.arange(COLUMNS, dtype=torch.int32) // GROUP)
    yield "gptq_v2", gptq.state_dict() | plain
    convert_gptq_v2_to_v1_format_module(gptq, QuantizeConfig(bits=4, group_size=GROUP))
    yield "gptq", gptq.state_dict() | plain


def block_fp8():
    """Likewise on the grid: each block's largest value is 448 times a power of two."""
    codes = torch.randint(-7, 8, (128, 256)) * 64
    plain = codes * torch.tensor([2**-9, 2**-12]).repeat_interleave(128)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    tensors = quantizer.convert({"matrix.weight": plain})
    tensors = {name.removeprefix("matrix."): tensor for name, tensor in tensors.items()}
    yield "fp8", tensors | {"plain": plain.half()}


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = {
        f"{layout}.{leaf}": tensor.contiguous().clone()
        for write in (four_bits, block_fp8)
        for layout, tensors in write()
        for leaf, tensor in tensors.items()
    }
    save_file(samples, Path(__file__).with_name("samples.safetensors"))
