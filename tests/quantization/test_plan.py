"""Which variants our kernels take, and what the formats' lists leave unquantized."""

import re

import pytest

from corex_ops.support import AbsentGpu
from model_patches.checkpoints import text_config
from model_patches.dispatch.chips import why_fp4_stays_stock
from model_patches.quantization.dialects import read_format
from model_patches.quantization.formats import Scheme
from model_patches.quantization.plan import Handover, Plan

TEXT = text_config("35B-A3B", num_hidden_layers=4)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "sym": True}
ATTENTION = {"qkv_proj", "o_proj"}
GDN = {"in_proj_qkvz", "in_proj_ba", "out_proj"}
SHARED = {"gate_up_proj", "down_proj"}
EVERYTHING = ATTENTION | GDN | SHARED | {"experts"}


def compressed(targets=("Linear",), inputs=None, packing="pack-quantized", **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {"0": group},
        "ignore": ["lm_head"],
    }


def plan_of(section, text, **options):
    return Plan(read_format(section), text, **options)


def held(section):
    plan = plan_of(section, TEXT)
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
        (
            compressed() | {"ignore": ["lm_head", "model.layers.3.self_attn.o_proj"]},
            EVERYTHING - {"o_proj"},
        ),
        (compressed(targets=[r"re:.*mlp\.experts\..*"]), {"experts"}),
        (GPTQ | {"lm_head": True}, EVERYTHING | {"lm_head"}),
        (
            text_config("35B-A3B-NVFP4")["quantization_config"],
            EVERYTHING - {"in_proj_ba"} | {"lm_head"},
        ),
        (
            NVFP4 | {"ignore": ["lm_head", "*attn*", "model.language_model.layers.*.mlp.shared*"]},
            {"experts"},
        ),
        (NVFP4 | {"ignore": ["lm_head", "self_attn.o_proj"]}, EVERYTHING - {"o_proj"}),
        (AUTO_ROUND | {"extra_config": {".*linear_attn.*": {"bits": 16}}}, EVERYTHING - GDN),
        (AUTO_ROUND | {"extra_config": {"linear_attn": {"bits": 16}}}, EVERYTHING - GDN),
        (
            AUTO_ROUND | {"extra_config": {"layers.3.self_attn": {"bits": 16}}},
            EVERYTHING - ATTENTION,
        ),
        (compressed(targets=["Linear", "Embedding"]), EVERYTHING),
        (NVFP4 | {"quant_algo": "W8A16_FP8", "ignore": ["lm_head"]}, EVERYTHING),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 4}}}, EVERYTHING | {"lm_head"}),
        (AUTO_ROUND | {"block_name_to_quantize": "model.visual.blocks"}, set()),
    ],
)
def test_each_formats_lists(section, expected):
    assert held(section) == expected


def test_gptqs_dynamic_rules_change_the_group():
    plan = plan_of(GPTQ | {"dynamic": {"+:.*experts": {"group_size": 32, "sym": False}}}, TEXT)
    assert plan.held("layers.0.mlp.experts") == Scheme("gptq", 32, False)
    assert plan.held("layers.3.self_attn.o_proj") == Scheme("gptq", 128, True)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (GPTQ | {"desc_act": True}, "gptq with act-order"),
        (GPTQ | {"bits": 8}, "8-bit weights"),
        (GPTQ | {"dynamic": {"+:.*attn": {"bits": 8}}}, "8-bit weights"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"group_size": -1}, "a scale for each channel"),
        (GPTQ | {"checkpoint_format": "marlin"}, "the marlin packing"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "quantization_config has error"),
        (AWQ | {"version": "gemv"}, "the gemv packing"),
        (FP8 | {"weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        (compressed(actorder="group"), "act-order"),
        (compressed(type="float", packing="mxfp4-pack-quantized"), "4-bit floats in groups of 32"),
        (compressed(inputs={"num_bits": 8}), "quantized activations"),
        (NVFP4 | {"quant_algo": "FP8_PB_WO", "group_size": 64}, r"blocks of \[64, 64\]"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "modelopt with NVFP4_AWQ"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp values"),
        ("int3", "method int3"),
    ],
)
def test_variants_that_we_lack(section, cause):
    assert re.search(cause, plan_of(section, TEXT).left()["layers.3.self_attn.o_proj"])


def test_only_the_modules_in_a_format_that_we_lack_are_left():
    plan = plan_of(
        AUTO_ROUND | {"extra_config": {"model.layers.3.self_attn.k_proj": {"bits": 8}}}, TEXT
    )
    assert list(plan.left()) == ["layers.3.self_attn.qkv_proj"] and not plan.widened()
    assert plan.held("layers.3.self_attn.o_proj") and not plan.held("layers.3.self_attn.qkv_proj")


@pytest.mark.parametrize(
    ("chip", "algorithm", "is_left"),
    [(120, "NVFP4", True), (120, "W4A16_NVFP4", False), (90, "NVFP4", False)],
)
def test_fp4_activations_stay_vllms_on_blackwell(chip, algorithm, is_left):
    section = text_config("35B-A3B-NVFP4")["quantization_config"]
    section["quantized_layers"]["model.layers.1.mlp.experts"] = {"quant_algo": algorithm}
    plan = plan_of(
        section, TEXT, handover=Handover(fp4_inputs=why_fp4_stays_stock(AbsentGpu(chip)))
    )
    assert list(plan.left()) == ["layers.1.mlp.experts"] * is_left


@pytest.mark.parametrize("inputs", [None, {"num_bits": 4}])
def test_modelopts_groups_tell_whether_its_nvfp4_has_fp4_activations(inputs):
    groups = {"group_0": {"weights": {"group_size": 16}, "input_activations": inputs}}
    plan = plan_of(NVFP4 | {"config_groups": groups}, TEXT)
    assert plan.held("layers.0.mlp.experts").has_fp4_inputs == bool(inputs)


def _with_groups_of_64(target):
    section = compressed(group_size=128)
    section["config_groups"]["1"] = compressed([target], group_size=64)["config_groups"]["0"]
    return section


@pytest.mark.parametrize(
    "section_with",
    [
        lambda leaf: GPTQ | {"dynamic": {f"+:.*{leaf}": {"group_size": 64}}},
        lambda leaf: AUTO_ROUND | {"extra_config": {leaf: {"group_size": 64}}},
        lambda leaf: _with_groups_of_64(f"re:.*{leaf}"),
    ],
    ids=["gptq", "auto-round", "compressed-tensors"],
)
@pytest.mark.parametrize(
    ("leaf", "groups"), [("v_proj", [128, 128, 64]), ("qkv_proj", [64, 64, 64])]
)
def test_a_pattern_for_one_part_of_a_stack_leaves_the_others(section_with, leaf, groups):
    plan = plan_of(section_with(leaf), TEXT)
    assert [plan.stored(f"layers.3.self_attn.{part}_proj").group for part in "qkv"] == groups


def test_ranks_that_cut_a_block_or_a_group_hold_smaller_ones():
    for section in FP8, GPTQ:
        assert plan_of(section, TEXT, ranks=8).held("layers.0.mlp.experts").group == 64
        assert (
            plan_of(section, TEXT, ranks=8, expert_slices=1).held("layers.0.mlp.experts").group
            == 128
        )


def test_experts_of_unlike_parts_are_widened():
    rule = {r"-:.*layers\.3\.mlp\.experts\.\d+\.down_proj": {}}
    assert plan_of(GPTQ | {"dynamic": rule}, TEXT).widened() == ["layers.3.mlp.experts"]


def test_no_op_gets_two_quantized_formats():
    section = text_config("35B-A3B-NVFP4")["quantization_config"]
    module = "layers.0.mlp.shared_expert.down_proj"
    section["quantized_layers"][f"model.{module}"] = {"quant_algo": "FP8"}
    assert plan_of(section, TEXT).widened() == [module]
