"""Our reading of each layout, against what GPTQModel, AutoAWQ and transformers wrote."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from model_patches.quantization.formats import Scheme
from model_patches.quantization.layouts import dequantize, to_common_layout


@pytest.mark.parametrize("layout", ["fp8", "gptq", "gptq_v2", "awq"])
def test_a_matrix_packed_by_the_formats_own_library(layout):
    samples = load_file(Path(__file__).with_name("samples.safetensors")).items()
    tensors = {name.partition(".")[2]: t for name, t in samples if name.startswith(f"{layout}.")}
    plain = tensors.pop("plain").float()
    scheme = Scheme("fp8") if layout == "fp8" else Scheme(layout, 32, symmetric=False)
    found = (
        to_common_layout(leaf, leaf, tensor, scheme, plain.shape, plain.device)
        for leaf, tensor in tensors.items()
    )
    assert torch.equal(dequantize(dict(filter(None, found)), scheme), plain)
