"""Dummy quantized weights must leave the routing spread, or a time is too low."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_config
from model_patches.checkpoints.sizes import mixed_nvfp4
from model_patches.quantization.formats import Scheme
from model_patches.quantization.layouts import dequantize
from tests.engine.harness import run_engine


@pytest.mark.engine
def test_tokens_choose_different_experts(tmp_path):
    config = text_config("tiny", num_experts=64, moe_intermediate_size=128)
    folder = write_config(tmp_path, config | {"quantization_config": mixed_nvfp4(config)})
    extension = "model_patches.tools.compare.dummy_weights.InEachWorker"
    options = {"load_format": "dummy", "worker_extension_cls": extension, "dtype": "bfloat16"}
    (experts,), (ops,), _ = run_engine(
        folder, [("distinct_experts", {"batch": 16, "steps": 3})], **options
    )
    # Even routing would give 25 of them, and a collapsed one 2.
    assert experts > 16 and any(op.endswith("[nvfp4]") for op in ops)


def test_vllms_nvfp4_parameters_become_as_small_as_plain_ones(monkeypatch):
    from vllm.model_executor import model_loader

    monkeypatch.setattr(model_loader, "register_model_loader", lambda _: lambda loader: loader)
    from model_patches.tools.compare.dummy_weights import _tame

    parameters = {
        "weight": torch.zeros(64, 64, dtype=torch.uint8),
        "weight_scale": torch.full((64, 8), -448).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.zeros(1),
    }
    _tame(parameters)
    plain = torch.empty(64, 128).uniform_(-1e-3, 1e-3)
    assert 0.5 < dequantize(parameters, Scheme("nvfp4", 16)).std() / plain.std() < 2
