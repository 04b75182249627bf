"""Shapes that an op takes, but not on its tensor-core kernel."""

import re
from pathlib import Path

import pytest
import torch

from corex_ops import planner
from corex_ops.planner import Matrix
from corex_ops.support import AbsentGpu
from model_patches import flags, path_table, paths
from model_patches.checkpoints import text_config
from model_patches.dispatch import table
from model_patches.sites import model_in_engine

H100, A100, ADA = AbsentGpu(90), AbsentGpu(80), AbsentGpu(89)


def site_on(gpu, weights, top_k=0, dtype=torch.bfloat16):
    switches = planner.switches(gpu, dtype, [Matrix(shape) for shape in weights], top_k=top_k)
    return table.Site(gpu, dtype, 1, switches=switches)


def moe_site(gpu, hidden, width, top_k, shared_width=0, dtype=torch.bfloat16):
    shared = [(1, hidden), (2 * shared_width, hidden), (hidden, shared_width)]
    weights = [(128, 2 * width, hidden), (128, hidden, width), (128, hidden)]
    return site_on(gpu, weights + (shared if shared_width else []), top_k, dtype)


@pytest.mark.parametrize(
    ("gpu", "sizes", "cause"),
    [
        (ADA, (4096, 8192, 150), "shared memory"),
        (H100, (4096, 14336, 2), "wider than 13000"),
        (H100, (256, 74, 3), "multiple of 32"),
        (H100, (256, 64, 3, 74), "multiple of 32"),
    ],
)
@pytest.mark.parametrize("step", ["MoE block", "experts"])
def test_the_portable_kernel_does_not_run_in_silence(warned, step, gpu, sizes, cause):
    flags._COREX_STRICT = True
    site, best = moe_site(gpu, *sizes), table.PATHS[step][0]
    assert paths.choose(step, site) == paths.choose(step, site._replace(tokens=4)) == best
    (warning,) = warned
    assert step in warning and "portable kernel" in warning and cause in warning


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [
        (ADA, (3584, 4736, 8)),
        (H100, (2048, 512, 8, 16384)),
        (ADA, (2048, 512, 8, 512)),
        (ADA, (4096, 1024, 10, 1024)),
    ],
)
def test_tuned_shapes_take_any_tokens_with_no_warning(warned, gpu, sizes):
    taken = [
        paths.choose("MoE block", moe_site(gpu, *sizes)._replace(tokens=n)) for n in (8, 9, 8192)
    ]
    assert taken == [table.DIRECT_MOE, table.GROUPED_MOE, table.GROUPED_MOE]
    assert not warned


def test_the_engine_comes_before_the_portable_grouped_kernel(warned):
    odd = moe_site(H100, 256, 74, 3)._replace(tokens=100)
    assert paths.choose("MoE block", odd) == table.STEPS
    assert paths.choose("experts", odd._replace(engine_has_kernel=True)) == table.ENGINE
    assert not warned
    assert paths.choose("experts", odd) == table.GROUPED_GEMM
    assert "portable kernel" in warned[0] and "multiple of 8" in warned[0]


@pytest.mark.parametrize(
    "flag", ["_USE_COREX_BATCHED_GEMM", "_USE_COREX_MOE_INDEX_COMBINE", "_USE_IX_FUSED_MOE"]
)
def test_the_fused_op_groups_no_tokens_against_a_flag(flag):
    setattr(flags, flag, False)
    assert paths.choose("MoE block", moe_site(H100, 256, 64, 3)._replace(tokens=9)) == table.STEPS


@pytest.mark.parametrize(
    ("outputs", "tokens", "path"),
    [
        ((12288, 64), 8, table.STREAMED_LINEAR),
        ((2048,), 16, table.STREAMED_LINEAR),
        ((12288, 64), 17, table.TILED_LINEAR),
        ((12288, 64), 64, table.TILED_LINEAR),
        ((12288, 64), 65, table.LINEAR),
        ((248320,), 64, table.TILED_LINEAR),
        ((248320,), 65, table.LINEAR),
        ((12288, 4), 17, table.LINEAR),
        ((2048,), 17, table.LINEAR),
    ],
)
def test_wide_projections_run_in_tiles_between_the_stream_and_cublas(outputs, tokens, path):
    site = site_on(H100, [(rows, 2048) for rows in outputs])._replace(tokens=tokens)
    assert paths.choose("projections", site) == path


def test_float32_has_no_tuned_kernel_to_miss(warned):
    assert paths.choose("MoE block", moe_site(H100, 250, 74, 3, dtype=torch.float32)) != table.STEPS
    assert not warned


def test_the_path_table_gives_the_cause():
    config = text_config("35B-A3B", moe_intermediate_size=500)
    model = model_in_engine(config, 1, H100, torch.bfloat16)
    (row,) = (line for line in path_table.render(model).splitlines() if "portable" in line)
    assert row.split()[:4] == ["MoE", "block", "1-4", "corex.fused_moe"] and "of 32" in row


def test_the_manual_shows_the_path_table_of_a_hopper(monkeypatch):
    monkeypatch.setenv("VLLM_USE_COREX_FUSED_PAGED_PREFILL", "1")
    text = path_table.render(model_in_engine(text_config("35B-A3B"), 1, H100, torch.bfloat16))
    page = Path(__file__).parents[2] / "docs" / "serving.md"
    assert text.partition("\n")[2] in page.read_text(encoding="utf-8")


def test_the_path_table_says_who_attends(monkeypatch):
    def row(**sizes):
        model = model_in_engine(text_config("35B-A3B", **sizes), 1, A100, torch.bfloat16)
        (line,) = re.findall(r"^ +attention +\d.*", path_table.render(model), re.MULTILINE)
        return line

    assert row().split()[2] == "vLLM" and "only on Hopper" in row()
    monkeypatch.setenv("VLLM_USE_COREX_FUSED_PAGED_PREFILL", "1")
    assert row().split()[2:] == ["corex.paged_attention"]
    assert "portable kernel" in row(head_dim=64)


def test_the_warning_is_given_under_torch_compile(warned):

    @torch.compile(backend="eager", fullgraph=True, dynamic=True)
    def is_ours(x):
        site = site_on(H100, [planner.describe(x).shape])
        return x + (paths.choose("projections", site) != table.LINEAR)

    assert is_ours(torch.zeros(2, 256)).all() and not warned
    assert is_ours(torch.zeros(2, 250)).all() and len(warned) == 1
