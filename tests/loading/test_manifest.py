"""The manifest against transformers' own model, and the inventory on formats that need a GPU."""

import pytest
import torch
import transformers

from model_patches.checkpoints import text_config, weights, write_config
from model_patches.loading.inventory import Inventory
from model_patches.loading.manifest import manifest, name_of, part_of
from model_patches.quantization.dialects import read_format
from model_patches.quantization.stored import CheckpointError
from tests.engine.harness import dense_config

CONFIGS = {"odd": text_config("odd"), "dense": dense_config()}


@pytest.mark.parametrize("vision", [False, True])
@pytest.mark.parametrize("config", CONFIGS)
def test_the_manifest_is_transformers_parameters(tmp_path, config, vision):
    folder = write_config(tmp_path, CONFIGS[config], vision=vision)
    expected = {
        name: tuple(tensor.shape)
        for stack, shape in weights.parameter_shapes(folder).items()
        for name, tensor in weights.split_experts(stack, torch.empty(shape, device="meta"))
    }
    read = transformers.AutoConfig.from_pretrained(folder)
    shapes = manifest(read.get_text_config().to_dict(), read.to_dict().get("vision_config"))
    assert expected == {name_of(k, vision): v for k, v in shapes.items() if part_of(k) != "mtp"}


@pytest.mark.parametrize("left_out", [None, "weight", "weight_scale", "weight_scale_2"])
def test_a_format_that_stays_on_vllms_layers_is_checked_too(left_out):
    text, module = text_config("tiny"), "model.layers.2.mlp.experts.5.up_proj"
    inventory = Inventory(text, None)
    for key, shape in manifest(text, None).items():
        if (name := name_of(key, False)) != f"{module}.weight":
            inventory.add(name, shape, "bfloat16")
    nvfp4 = {"weight": (64, 128), "weight_scale": (64, 16), "weight_scale_2": (), "input_scale": ()}
    dtypes = {"weight": "uint8", "weight_scale": "float8_e4m3fn"}
    for leaf in nvfp4.keys() - {left_out}:
        inventory.add(f"{module}.{leaf}", nvfp4[leaf], dtypes.get(leaf, "float32"))
    if left_out is None:
        assert inventory.require_whole(inventory.parts()) is None
        return
    with pytest.raises(CheckpointError, match=rf"reads: {module}.{left_out}\b"):
        inventory.require_whole(inventory.parts())


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
MATRIX = "model.layers.2.mlp.experts.5.up_proj"  # 64 outputs and 256 inputs


@pytest.mark.parametrize(
    ("section", "leaf", "dtype", "right"),
    [
        (AWQ, "qweight", "int32", (256, 8)),
        (AWQ, "qzeros", "int32", (8, 8)),
        (AWQ, "scales", "float16", (8, 64)),
        (None, "weight_packed", "uint8", (64, 128)),
        (None, "weight_scale", "float8_e4m3fn", (64, 16)),
        (None, "weight", "int8", (64, 256)),
    ],
)
def test_packed_shapes_are_checked_whoever_runs_the_layers(section, leaf, dtype, right):
    inventory = Inventory(text_config("tiny"), None, section and read_format(section))
    inventory.add(f"{MATRIX}.{leaf}", right, dtype)
    with pytest.raises(CheckpointError, match=f"{MATRIX}.{leaf} has shape"):
        inventory.add(f"{MATRIX}.{leaf}", (right[0], 2 * right[1]), dtype)


def test_zero_points_are_required_whoever_runs_the_layers():
    inventory = Inventory(text_config("tiny"), None, read_format(AWQ))
    inventory.add(f"{MATRIX}.qweight", (256, 8), "int32")
    inventory.add(f"{MATRIX}.scales", (8, 64), "float16")
    for key, shape in manifest(text_config("tiny"), None).items():
        if (name := name_of(key, False)) != f"{MATRIX}.weight":
            inventory.add(name, shape, "bfloat16")
    with pytest.raises(CheckpointError, match=f"reads: {MATRIX}.qzeros"):
        inventory.require_whole(inventory.parts())
