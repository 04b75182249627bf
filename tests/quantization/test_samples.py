"""Our reading of each layout, against what the format's own library wrote."""

import json
from collections import ChainMap
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from model_patches.checkpoints import text_config
from model_patches.quantization.dialects import read_format
from model_patches.quantization.formats import Scheme
from model_patches.quantization.layouts import dequantize, to_common_layout
from model_patches.quantization.plan import Plan
from model_patches.quantization.stream import CheckpointStream

CHECKPOINTS = Path(__file__).with_name("checkpoint_samples.safetensors")
CONFIGS = safe_open(CHECKPOINTS, "pt").metadata()
# Of rounding normal numbers to each format, relative to their size, with a fifth to spare.
ROUNDING = {"fp8": 0.032, "int4": 0.12, "nvfp4": 0.115}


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
    assert torch.equal(dequantize(dict(ChainMap(*found)), scheme), plain)


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_a_checkpoint_written_by_the_formats_own_library(name):
    section, tensor_names = json.loads(CONFIGS[name])
    sizes = {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "shared_expert_intermediate_size": 32,
    }
    text, form = text_config("tiny", **sizes), read_format(section)
    plan, by_lists = Plan(form, text, tensors=tensor_names), Plan(form, text)
    assert not plan.left() and not plan.widened() and plan.held("layers.0.mlp.experts")
    assert all(plan.held(owner) == by_lists.held(owner) for owner in plan.owners())

    samples = load_file(CHECKPOINTS)
    tensors = [
        (key.partition("/")[2], t) for key, t in samples.items() if key.startswith(f"{name}/")
    ]
    ((_, weight),) = CheckpointStream(plan, lambda _: None, torch.device("cpu"), torch.float32)(
        tensors
    )
    plain, scheme = samples["plain"].float(), plan.held("layers.1.mlp.shared_expert.gate_up_proj")
    assert (weight - plain).norm() / plain.norm() < ROUNDING[scheme.format]
