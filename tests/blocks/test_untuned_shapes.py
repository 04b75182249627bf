"""Shapes that an op takes, but not on its tensor-core kernel. The chips are stand-ins."""

import re
from pathlib import Path

import pytest
import torch

from corex_ops import _library
from model_patches import flags, path_table, paths
from model_patches.blocks import MoeWeights
from model_patches.checkpoints import text_config
from model_patches.sites import model_in_engine

GPU = torch.device("cuda:0")
H100, ADA = 227 << 10, 99 << 10  # shared memory


@pytest.fixture
def chip(monkeypatch):
    def chip(shared_bytes):
        monkeypatch.setattr(_library, "code_arch", lambda index: 80)
        monkeypatch.setattr(_library, "shared_bytes", lambda index: shared_bytes)
        monkeypatch.setattr(_library, "CUDA_ARCHS", ("8.0",))

    return chip


def moe_site(hidden, width, top_k, shared_width=0, dtype=torch.bfloat16):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    shared = empty(1, hidden), empty(2 * shared_width, hidden), empty(hidden, shared_width)
    experts = empty(128, 2 * width, hidden), empty(128, hidden, width)
    weights = MoeWeights(empty(128, hidden), *experts, top_k, shared if shared_width else ())
    return weights.site(empty(1, hidden), False)._replace(device=GPU)


@pytest.mark.parametrize(
    ("shared_bytes", "sizes", "cause"),
    [
        (ADA, (3584, 4736, 8), "shared memory"),
        (H100, (2048, 512, 8, 16384), "shared memory"),
        (H100, (4096, 14336, 2), "wider than 13000"),
        (H100, (256, 74, 3), "multiple of 32"),
        (H100, (256, 64, 3, 74), "multiple of 32"),
    ],
)
@pytest.mark.parametrize("step", ["MoE block", "experts"])
def test_the_portable_kernel_does_not_run_in_silence(
    chip, warned, step, shared_bytes, sizes, cause
):
    chip(shared_bytes)
    flags._COREX_STRICT = True
    site, best = moe_site(*sizes), paths.PATHS[step][0]
    assert paths.choose(step, site) == paths.choose(step, site._replace(tokens=4)) == best
    (warning,) = warned
    assert step in warning and "portable kernel" in warning and cause in warning


@pytest.mark.parametrize(
    ("shared_bytes", "sizes"),
    [(H100, (3584, 4736, 8)), (ADA, (2048, 512, 8, 512)), (ADA, (4096, 1024, 10, 1024))],
)
def test_tuned_shapes_take_any_tokens_with_no_warning(chip, warned, shared_bytes, sizes):
    chip(shared_bytes)
    taken = [paths.choose("MoE block", moe_site(*sizes)._replace(tokens=n)) for n in (4, 5, 8192)]
    assert taken == [paths.DIRECT_MOE, paths.GROUPED_MOE, paths.GROUPED_MOE]
    assert not warned


def test_the_engine_comes_before_the_portable_grouped_kernel(chip, warned):
    chip(H100)
    odd = moe_site(256, 74, 3)._replace(tokens=100)
    assert paths.choose("MoE block", odd) == paths.STEPS
    assert paths.choose("experts", odd._replace(engine_has_kernel=True)) == paths.ENGINE
    assert not warned
    assert paths.choose("experts", odd) == paths.GROUPED_GEMM
    assert "portable kernel" in warned[0] and "multiple of 8" in warned[0]


@pytest.mark.parametrize(
    "flag", ["_USE_COREX_BATCHED_GEMM", "_USE_COREX_MOE_INDEX_COMBINE", "_USE_IX_FUSED_MOE"]
)
def test_the_fused_op_groups_no_tokens_against_a_flag(chip, flag):
    chip(H100)
    setattr(flags, flag, False)
    assert paths.choose("MoE block", moe_site(256, 64, 3)._replace(tokens=8)) == paths.STEPS


@pytest.mark.parametrize(
    ("outputs", "tokens", "path"),
    [
        ((12288, 64), 4, paths.STREAMED_LINEAR),
        ((2048,), 16, paths.STREAMED_LINEAR),
        ((12288, 64), 5, paths.TILED_LINEAR),
        ((12288, 64), 128, paths.TILED_LINEAR),
        ((12288, 64), 129, paths.LINEAR),
        ((248320,), 64, paths.TILED_LINEAR),
        ((248320,), 65, paths.LINEAR),
        ((12288, 4), 17, paths.LINEAR),
        ((2048,), 17, paths.LINEAR),
    ],
)
def test_wide_projections_run_in_tiles_between_the_stream_and_cublas(chip, outputs, tokens, path):
    chip(H100)
    site = paths.Site(GPU, torch.bfloat16, tokens, 2048, outputs=outputs)
    assert paths.choose("projections", site) == path


def test_float32_has_no_tuned_kernel_to_miss(chip, warned):
    chip(H100)
    assert paths.choose("MoE block", moe_site(250, 74, 3, dtype=torch.float32)) != paths.STEPS
    assert not warned


def test_the_path_table_gives_the_cause(chip):
    chip(H100)
    config = text_config("35B-A3B", moe_intermediate_size=500)
    model = model_in_engine(config, 1, GPU, torch.bfloat16)
    (row,) = (line for line in path_table.render(model).splitlines() if "portable" in line)
    assert row.split()[:4] == ["MoE", "block", "1-4", "corex.fused_moe"] and "of 32" in row


def test_the_manual_shows_the_path_table_of_a_hopper(chip, monkeypatch):
    chip(H100)
    monkeypatch.setattr(_library, "code_arch", lambda index: 90)
    monkeypatch.setenv("VLLM_USE_COREX_FUSED_PAGED_PREFILL", "1")
    table = path_table.render(model_in_engine(text_config("35B-A3B"), 1, GPU, torch.bfloat16))
    page = Path(__file__).parents[2] / "docs" / "serving.md"
    assert table.partition("\n")[2] in page.read_text(encoding="utf-8")


def test_the_path_table_says_who_attends(chip, monkeypatch):
    def row(**sizes):
        model = model_in_engine(text_config("35B-A3B", **sizes), 1, GPU, torch.bfloat16)
        (line,) = re.findall(r"^ +attention +\d.*", path_table.render(model), re.MULTILINE)
        return line

    chip(H100)
    assert row().split()[2] == "vLLM" and "only on Hopper" in row()
    monkeypatch.setenv("VLLM_USE_COREX_FUSED_PAGED_PREFILL", "1")
    assert row().split()[2:] == ["corex.paged_attention"]
    assert "portable kernel" in row(head_dim=64)


def test_the_warning_is_given_under_torch_compile(chip, warned):
    chip(H100)

    @torch.compile(backend="eager", fullgraph=True, dynamic=True)
    def is_ours(x):
        site = paths.Site(GPU, torch.bfloat16, *x.shape)
        return x + (paths.choose("projections", site) != paths.LINEAR)

    assert is_ours(torch.zeros(2, 256)).all() and not warned
    assert is_ours(torch.zeros(2, 250)).all() and len(warned) == 1
