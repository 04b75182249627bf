import subprocess
import sys

import pytest

from model_patches.checkpoints import SIZES, text_config, write_config
from model_patches.checkpoints.weights import parameter_shapes
from model_patches.quantization.dialects import read_format
from model_patches.quantization.names import key_of
from model_patches.quantization.plan import Plan


@pytest.mark.parametrize("name", ["35B-A3B", "35b-a3b", "Qwen3.5-35B-A3B", "qwen/QWEN3.5-35b-A3B"])
def test_name_spellings(name):
    assert text_config(name) == SIZES["35B-A3B"]


def test_unknown_name_lists_the_sizes():
    with pytest.raises(
        ValueError, match=r"'36B'.*35B-A3B, 122B-A10B, 397B-A17B, 27B, 4B, tiny, odd"
    ):
        text_config("36B")


def test_changes_do_not_reach_the_table():
    config = text_config("tiny", num_hidden_layers=8)
    config["rope_parameters"]["rope_theta"] = 1
    assert config["num_hidden_layers"] == 8
    assert SIZES["tiny"]["num_hidden_layers"] == 4
    assert SIZES["tiny"]["rope_parameters"]["rope_theta"] == 10000000


@pytest.mark.parametrize(
    ("name", "billions"),
    [("35B-A3B", 35), ("122B-A10B", 122), ("397B-A17B", 397), ("27B", 27), ("4B", 4)],
)
def test_parameter_count_matches_the_name(tmp_path, name, billions):
    shapes = parameter_shapes(write_config(tmp_path, text_config(name)))
    assert sum(shape.numel() for shape in shapes.values()) / 1e9 == pytest.approx(billions, abs=1)


def test_listing_the_sizes_imports_nothing_heavy():
    code = (
        "import sys, model_patches.checkpoints.sizes;"
        "print(sorted({'torch', 'transformers', 'vllm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", ["27B-FP8", "27B-Int4", "27B-NVFP4"])
def test_the_dense_sizes_quantize_every_projection_but_the_gates(name):
    config = text_config(name)
    plan = Plan(read_format(config["quantization_config"]), config)

    def is_quantized(module):
        return plan.stored(key_of(f"model.layers.0.{module}")) is not None

    assert is_quantized("mlp.down_proj") and is_quantized("linear_attn.in_proj_qkv")
    assert not is_quantized("linear_attn.in_proj_a") and not is_quantized("linear_attn.in_proj_b")
