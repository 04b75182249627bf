"""Which variants our kernels take, and what the formats' lists leave unquantized."""

import pytest

from model_patches.checkpoints import text_config
from model_patches.quantization.formats import UnsupportedVariant
from model_patches.quantization.plan import Plan

TEXT = text_config("35B-A3B", num_hidden_layers=4)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
ATTENTION = {"qkv_proj", "o_proj"}
GDN = {"in_proj_qkvz", "in_proj_ba", "out_proj"}
SHARED = {"gate_up_proj", "down_proj"}
EVERYTHING = ATTENTION | GDN | SHARED | {"experts"}


def compressed(targets=("Linear",), inputs=None, packing="pack-quantized", **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"0": group}}


def held(section):
    plan = Plan(section, TEXT)
    return {owner.rpartition(".")[2] for owner in plan.owners() if plan.held(owner)}


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (text_config("35B-A3B-FP8")["quantization_config"], EVERYTHING - {"in_proj_ba"}),
        (text_config("35B-A3B-GPTQ-Int4")["quantization_config"], {"experts"}),
        (FP8 | {"ignored_layers": ["linear_attn", "mlp.gate"]}, EVERYTHING - GDN),
        (
            FP8 | {"modules_to_not_convert": ["model.language_model.layers.3.self_attn.o_proj"]},
            EVERYTHING - {"o_proj", "in_proj_ba"},
        ),
        (AWQ | {"modules_to_not_convert": ["attn", "shared_expert"]}, {"experts"}),
        (AWQ | {"modules_to_not_convert": ["mlp.experts"]}, EVERYTHING - {"experts"}),
        (GPTQ | {"dynamic": {r"-:model\.layers\.\d+\.linear_attn": {}}}, EVERYTHING - GDN),
        (GPTQ | {"dynamic": {"+:.*o_proj": {}, "-:.*attn": {}}}, SHARED | {"experts", "o_proj"}),
        (
            GPTQ | {"modules_in_block_to_quantize": [[f"self_attn.{n}_proj" for n in "qkvo"]]},
            ATTENTION | {"experts"},
        ),
        (compressed() | {"ignore": ["lm_head", "re:.*shared_expert.*"]}, EVERYTHING - SHARED),
        (compressed() | {"ignore": ["model.layers.3.self_attn.o_proj"]}, EVERYTHING - {"o_proj"}),
        (compressed(targets=[r"re:.*mlp\.experts\..*"]), {"experts"}),
    ],
)
def test_each_formats_lists(section, expected):
    assert held(section) == expected


def test_gptqs_dynamic_rules_change_the_group():
    plan = Plan(GPTQ | {"dynamic": {"+:.*experts": {"group_size": 32, "sym": False}}}, TEXT)
    assert plan.held("layers.0.mlp.experts") == ("gptq", 32, False)
    assert plan.held("layers.3.self_attn.o_proj") == ("gptq", 128, True)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (GPTQ | {"desc_act": True}, "gptq with act-order"),
        (GPTQ | {"bits": 8}, "8-bit weights"),
        (GPTQ | {"dynamic": {"+:.*attn": {"bits": 8}}}, "8-bit weights"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"group_size": -1}, "a scale for each channel"),
        (GPTQ | {"checkpoint_format": "marlin"}, "the marlin packing"),
        (GPTQ | {"lm_head": True}, "a quantized LM head"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "quantization_config has error"),
        (AWQ | {"version": "gemv"}, "the gemv packing"),
        (FP8 | {"weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        (FP8 | {"weight_block_size": None}, "a scale for each tensor"),
        (FP8 | {"activation_scheme": "static"}, "static activation scales"),
        (compressed(actorder="group"), "act-order"),
        (compressed(type="float", packing="nvfp4-pack-quantized"), r"4-bit floats \(nvfp4"),
        (compressed(inputs={"num_bits": 8}), "quantized activations"),
        (compressed(targets=["Linear", "lm_head"]), "a quantized LM head"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "method modelopt"),
        ("int3", "method int3"),
    ],
)
def test_variants_that_we_lack(section, cause):
    with pytest.raises(UnsupportedVariant, match=cause):
        Plan(section, TEXT)


def test_experts_are_never_widened_to_suit_the_ranks():
    with pytest.raises(UnsupportedVariant, match="64 columns of each expert"):
        Plan(FP8, TEXT, ranks=8)
    assert Plan(FP8, TEXT, ranks=8, expert_slices=1).held("layers.0.mlp.experts")
    assert Plan(GPTQ, TEXT, ranks=8).held("layers.0.mlp.experts").group == 64


def test_experts_of_unlike_parts_are_widened_in_one_layer_at_most():
    text = text_config("35B-A3B-GPTQ-Int4")
    section = text["quantization_config"]

    def plan(layers):
        rule = {rf"-:.*layers\.{layers}\.mlp\.experts\.\d+\.down_proj": {}}
        return Plan(section | {"dynamic": rule | section["dynamic"]}, text)

    assert plan("3").widened() == ["layers.3.mlp.experts"]
    with pytest.raises(UnsupportedVariant, match=r"layers\.0\.mlp\.experts and 39 more"):
        plan(r"\d+")
