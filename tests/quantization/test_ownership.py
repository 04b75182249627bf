"""The settings under which a quantized model is left to vLLM, or refused where it has no kernel."""

import re

import pytest
import torch

from model_patches.checkpoints import write_config
from model_patches.engine.cpu_platform.detection import platform_if_needed
from model_patches.log import logger
from model_patches.tools.doctor.findings import Findings
from model_patches.tools.doctor.model import check_model
from tests.quantization.loading import engine_config, load, narrow_config
from tests.quantization.writers import compressed_fp8_by_channel, fp8, gptq

pytestmark = pytest.mark.skipif(platform_if_needed() is None, reason="needs the CPU platform")


def folder_of(root, writer):
    return write_config(root, narrow_config(quantization_config=writer.section))


@pytest.mark.parametrize(
    ("writer", "options", "cause"),
    [
        (fp8(), {"enable_lora": True, "lora_target_modules": ["down_proj"]}, "LoRA may target"),
        (fp8(), {"load_format": "sharded_state"}, "weights in vLLM's layout"),
        (fp8(), {"linear_backend": "triton"}, "--linear-backend triton"),
        (fp8(), {"tensor_parallel_size": 2}, "64 columns of each expert"),
        (gptq().listing(desc_act=True), {}, "Nor can corex-ops run it: .*act-order"),
    ],
)
def test_refused_without_a_gpu(tmp_path, writer, options, cause):
    with pytest.raises(ValueError, match=cause):
        engine_config(folder_of(tmp_path, writer), dtype="bfloat16", **options)


def foretold(folder):
    check_model(str(folder), 1, "auto", torch.device("cpu"), [], found := Findings())
    return found[0].problem


def test_the_refusal_of_a_variant_gives_the_cause_that_doctor_foretold(tmp_path):
    """On a GPU it runs on vLLM's layers: see test_quantized_beside_stock."""
    folder = folder_of(tmp_path, compressed_fp8_by_channel())
    cause = foretold(folder).removeprefix("every layer stays vLLM's own: ")
    assert "a scale for each tensor or channel" in cause
    with pytest.raises(ValueError, match=re.escape(cause)):
        engine_config(folder, dtype="bfloat16")


def test_the_engines_one_line_is_what_doctor_foretold(tmp_path, worker, monkeypatch):
    folder, lines = write_config(tmp_path, narrow_config(output_gate_type="sigmoid")), []
    monkeypatch.setattr(logger, "info", lambda text, *values: lines.append(text % values))
    model = load(folder, load_format="dummy")
    assert lines == [f"corex-ops: {foretold(folder)}"] and "output_gate_type" in lines[0]
    assert all(type(part).__module__.startswith("vllm.") for part in model.model.layers)
