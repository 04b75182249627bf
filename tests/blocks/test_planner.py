"""The planner on every published size and known chip, none of which need be here."""

import json
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from corex_ops import planner
from corex_ops.planner import Matrix
from corex_ops.support import KNOWN_CHIPS, AbsentGpu
from model_patches import paths
from model_patches.checkpoints import text_config
from model_patches.dispatch import table
from model_patches.dispatch.config import ConfigError, require_split
from model_patches.dispatch.steps import explain
from model_patches.quantization.dialects import read_format
from model_patches.quantization.plan import Plan
from model_patches.sites import matrices_on_rank, model_in_engine
from model_patches.tools.cli.main import main

SIZES = "27B", "35B-A3B", "122B-A10B", "397B-A17B"
SECTIONS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
TOKENS = *range(1, 18), 32, 64, 128, 129, 256, 512, 513, 2048, 8192
WITH_TENSOR_CORES = [AbsentGpu(arch) for arch in KNOWN_CHIPS if arch >= 80]
DEQUANTIZING = table.LINEAR, table.EXPERT_LOOP, table.EVERY_EXPERT


def splits(size, section):
    text = text_config(size)
    for ranks, is_expert_parallel in product((1, 2, 4, 8), (False, True)):
        slices = 1 if is_expert_parallel else ranks
        try:
            require_split(text, ranks, slices)
            yield text, ranks, slices, Plan(read_format(section), text, ranks, slices)
        except ConfigError:
            continue


@pytest.mark.parametrize("gpu", WITH_TENSOR_CORES, ids=lambda gpu: str(gpu.capability))
@pytest.mark.parametrize("form", SECTIONS)
@pytest.mark.parametrize("size", SIZES)
def test_no_quantized_matrix_is_dequantized_whole(size, form, gpu):
    walked = 0
    for text, ranks, slices, plan in splits(size, SECTIONS[form]):
        model = model_in_engine(text, ranks, gpu, torch.bfloat16, slices, plan)
        sites = [("projections", model.projections)]
        sites += [("MoE block" if model.mlp.experts else "gate and up", model.mlp)]
        for name, matrix in matrices_on_rank(text, ranks, slices, plan).items():
            if matrix.format == form and "expert" not in name and "proj_ba" not in name:
                switches = planner.switches(gpu, torch.bfloat16, [matrix], "gate_up" in name)
                sites.append(
                    ("projections", model.projections._replace(switches=switches, is_joint=False))
                )
        for (step, site), tokens in product(sites, TOKENS):
            path, passed = explain(step, site._replace(tokens=tokens))
            where = step, ranks, slices, tokens, site.switches
            assert form in site.formats and path not in (*DEQUANTIZING, table.STEPS), where
            assert table.TENSOR_CORES not in [miss.path for miss in passed], where
            walked += 1
    assert walked >= 2 * 4 * len(TOKENS)


@pytest.mark.parametrize("form", SECTIONS)
@pytest.mark.parametrize("gpu", WITH_TENSOR_CORES, ids=lambda gpu: str(gpu.capability))
def test_the_stream_takes_long_rows_on_every_chip(form, gpu):
    switches = planner.switches(gpu, torch.bfloat16, [Matrix((256, 17408), form)])
    assert switches.most_direct == 8 and not switches.why_no_gemm


@pytest.mark.parametrize(
    ("shape", "form", "most_direct", "fewest_fp8"),
    [
        ((5120, 6144), "int4", 4, planner.NO_LIMIT),
        ((5120, 6144), "fp8", 8, 9),
        ((5120, 17408), "fp8", 8, 17),
        ((5120, 6144), "plain", 8, planner.NO_LIMIT),
        ((12288, 2048), "plain", 16, planner.NO_LIMIT),
        ((12288, 2048), "fp8", 8, 9),
        ((2048, 4096), "fp8", 16, 17),
        ((2560, 2048), "fp8", 16, 33),
        ((2048, 1024), "fp8", 16, 65),
        ((4608, 2048), "int4", 8, planner.NO_LIMIT),
        ((2048, 4096), "int4", 16, planner.NO_LIMIT),
    ],
)
def test_larger_weights_take_the_gemm_sooner(shape, form, most_direct, fewest_fp8):
    switches = planner.switches(AbsentGpu(90), torch.bfloat16, [Matrix(shape, form)])
    assert (switches.most_direct, switches.fewest_fp8) == (most_direct, fewest_fp8)


@pytest.mark.parametrize(
    ("arch", "width", "fewest_fp8"), [(90, 512, 64), (90, 1024, 513), (89, 512, 513)]
)
def test_narrow_experts_meet_fp8_inputs_sooner(arch, width, fewest_fp8):
    experts = [Matrix((256, 2 * width, 2048), "fp8"), Matrix((256, 2048, width), "fp8")]
    weights = [*experts, Matrix((256, 2048))]
    assert (
        planner.switches(AbsentGpu(arch), torch.bfloat16, weights, False, 8).fewest_fp8
        == fewest_fp8
    )


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (Matrix((64, 128)), ""),
        (Matrix((64, 128), "int4"), "one op has weights in two quantized formats"),
        (Matrix((64, 128), strides=(1, 64)), "a weight's rows are not contiguous"),
    ],
)
def test_the_gemm_looks_at_both_weights(second, cause):
    weights = [Matrix((4096, 128), "fp8"), second]
    assert planner.switches(AbsentGpu(90), torch.bfloat16, weights).why_no_gemm == cause


SIZE = st.sampled_from([0, 1, 7, 8, 64, 96, 128, 2048, 17408, 1 << 20, 1 << 24])
MATRIX = st.builds(
    Matrix, st.lists(SIZE, min_size=1, max_size=4).map(tuple), st.sampled_from(["plain", *SECTIONS])
)


@settings(max_examples=600)
@given(
    st.sampled_from([torch.device("cpu"), *map(AbsentGpu, KNOWN_CHIPS)]),
    st.lists(MATRIX, max_size=7),
    st.booleans(),
    st.sampled_from([0, 0, -1, 1, 8, 300]),
)
def test_weights_that_the_op_will_refuse_still_get_an_answer(device, weights, gated, top_k):
    assert planner.switches(device, torch.bfloat16, weights, gated, top_k).most_direct >= 0


def test_a_weight_is_not_dequantized_in_silence(warned):
    gpu, odd = AbsentGpu(90), Matrix((256, 136), "fp8")
    switches = planner.switches(gpu, torch.bfloat16, [odd])
    site = table.Site(gpu, torch.bfloat16, 40, switches=switches, formats=("fp8",))
    assert paths.choose("projections", site) == table.LINEAR
    (warning,) = warned
    assert "dequantized in each step" in warning and "multiple of 16" in warning


@pytest.mark.parametrize(
    ("gpu", "opening"),
    [("9.0", "Accelerated: "), ("8.9", "Accelerated in part: attention"), ("10.0", "Not acc")],
)
def test_doctor_answers_for_a_gpu_that_is_not_here(capsys, gpu, opening):
    assert main(["doctor", "--gpu", gpu]) == 0
    assert capsys.readouterr().out.startswith(opening)
    main(["doctor", "--gpu", gpu, "--model", "27B-FP8", "--tp", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["model"]["device"].endswith(gpu)


def test_doctor_names_the_gpus_that_it_knows(capsys):
    assert main(["doctor", "--gpu", "4090"]) == 2
    assert "capabilities are 7.5, 8.0" in capsys.readouterr().err


def test_a_path_that_takes_no_tokens_is_not_named():
    gpu = AbsentGpu(90)
    narrow = [Matrix((8, 64, 256), "int4"), Matrix((8, 256, 32), "int4"), Matrix((8, 256))]
    switches = planner.switches(gpu, torch.bfloat16, narrow, top_k=2)
    site = table.Site(gpu, torch.bfloat16, 1, switches=switches, formats=("int4",))
    assert explain("MoE block", site) == (table.GROUPED_MOE, [])
