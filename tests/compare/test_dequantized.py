"""`verify`'s truth for a quantized checkpoint, and the random ones that it writes."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.tools.compare.transformers_engine import TransformersEngine
from tests.quantization.writers import awq, compressed, fp8, modelopt_nvfp4, write_quantized

SIZES = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 3}
SIZES |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def parameters(folder):
    return TransformersEngine(str(folder), {"dtype": "float32", "device": "cpu"}).model.state_dict()


@pytest.mark.parametrize(
    ("writer", "vision"),
    [(fp8(), True), (awq(64), False), (compressed(32), False), (modelopt_nvfp4(), True)],
)
def test_transformers_gets_the_plain_twin(tmp_path, writer, vision):
    plain = write_random_checkpoint(tmp_path / "plain", text_config("tiny", **SIZES), vision=vision)
    torch.testing.assert_close(
        *map(parameters, write_quantized(plain, tmp_path, writer)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("size", "changed", "rounding"),
    [("35B-A3B-FP8", 17, 0.04), ("35B-A3B-GPTQ-Int4", 4, 0.13), ("35B-A3B-NVFP4", 14, 0.11)],
)
def test_a_quantized_size_is_the_plain_one_rounded(tmp_path, size, changed, rounding):
    section = {"quantization_config": text_config(size)["quantization_config"]}
    plain, rounded = (
        parameters(write_random_checkpoint(tmp_path / name, text_config("tiny", **SIZES | more)))
        for name, more in {"plain": {}, "rounded": section}.items()
    )
    errors = [(rounded[name] - weight).norm() / weight.norm() for name, weight in plain.items()]
    assert sum(error > 0 for error in errors) == changed and max(errors) < rounding
