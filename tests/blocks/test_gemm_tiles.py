"""A dense GEMM's blocks take each step of each tile once, on any chip. This needs no GPU."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.tilings import TILINGS

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"
PARTS = "gemm_tiles", "dense_tiles", "gemm_time", "operands"
COUNTS = "split", "turns", "blocks", "cuts", "partners", "tall", "outbox"
HOPPER = 90, 132, 227 << 10
CHIPS = st.just(HOPPER) | st.tuples(
    st.sampled_from([80, 89, 90, 120]),
    st.sampled_from([20, 78, 170]),
    st.sampled_from([99 << 10, 163 << 10]),
)
METHODS = st.sampled_from(["plain 0 0", "fp8 7 0", "fp8 7 1", "int4 5 0", "int4 7 0", "nvfp4 5 0"])


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    program = tmp_path_factory.mktemp("tiles") / "walk"
    sources = (
        HERE / "gemm_tiles.cpp",
        *(KERNELS / f"planner/{name}.cpp" for name in PARTS),
    )
    subprocess.run(["c++", "-std=c++17", f"-I{KERNELS}", *sources, "-o", program], check=True)
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def ask(*words):
            print(*words, file=run.stdin, flush=True)
            *counts, fault = run.stdout.readline().rstrip("\n").split(" ", len(COUNTS))
            assert not fault
            return dict(zip(COUNTS, map(int, counts), strict=True))

        yield ask


@settings(max_examples=1500)
@given(
    CHIPS,
    METHODS,
    st.integers(1, 140) | st.integers(1, 3000),
    st.integers(1, 2400).map(lambda n: 16 * n),
    st.integers(1, 600).map(lambda n: 32 * n) | st.sampled_from([2048, 4096, 5120, 6144]),
    st.sampled_from([0, 0, 96, 1024]),
    st.integers(0, 1),
    st.sampled_from([0, 0, 0, 1]),
)
def test_each_step_is_taken_once(
    plan, chip, method, tokens, outputs, row, second, gated, invariant
):
    assume(chip[0] >= 89 or not method.endswith(" 1"))  # FP8 tensor cores
    assert plan(*chip, method, tokens, outputs, row, second, gated, invariant)["blocks"] > 0


@pytest.mark.parametrize("method", ["plain 0 0", "fp8 7 0", "int4 7 0"])
@pytest.mark.parametrize("tokens", [5, 16, 64])
def test_a_narrow_projection_fills_the_chip(plan, method, tokens):
    found = plan(*HOPPER, method, tokens, 5120, 17408, 0, 0, 0)
    assert found["split"] and found["blocks"] >= 120


@pytest.mark.parametrize(("multiprocessors", "tokens"), [(16, 33), (20, 60), (40, 80), (40, 128)])
def test_clusters_fit_a_part_of_the_chip(plan, multiprocessors, tokens):
    found = plan(90, multiprocessors, 227 << 10, "int4 7 0", tokens, 5136, 3200, 48, 0, 0)
    assert 0 < found["blocks"] <= multiprocessors


def test_one_round_of_narrow_tiles_takes_turns(plan):
    found = plan(*HOPPER, "fp8 7 0", 16, 12288, 2048, 64, 0, 0)
    assert (found["split"], found["turns"], found["blocks"]) == (0, 1, 97)


@pytest.mark.parametrize("method", ["fp8 7 1", "int4 7 0"])
def test_the_gpu_tests_meet_each_kind_of_tiling(plan, method):
    plans = [plan(*HOPPER, method, *map(int, shape), 0) for shape in TILINGS]
    for is_tall in 0, 1:
        own = [found for found in plans if found["tall"] == is_tall]
        assert any(found["partners"] == 2 for found in own)
        assert any(found["cuts"] > 1 for found in own)
        assert any(found["outbox"] for found in own)
