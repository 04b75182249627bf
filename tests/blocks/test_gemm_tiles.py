"""A dense GEMM's blocks take each step of each tile once, on any chip. This needs no GPU."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"
HOPPER = 90, 132, 227 << 10
CHIPS = st.just(HOPPER) | st.tuples(
    st.sampled_from([89, 90]),
    st.sampled_from([20, 78, 170]),
    st.sampled_from([99 << 10, 163 << 10]),
)
METHODS = st.sampled_from(["plain 0 0", "fp8 7 0", "fp8 7 1", "int4 5 0", "int4 7 0"])


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    program = tmp_path_factory.mktemp("tiles") / "walk"
    sources = (
        HERE / "gemm_tiles.cpp",
        KERNELS / "planner/gemm_tiles.cpp",
        KERNELS / "planner/operands.cpp",
    )
    subprocess.run(["c++", "-std=c++17", f"-I{KERNELS}", *sources, "-o", program], check=True)
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def ask(*words):
            print(*words, file=run.stdin, flush=True)
            *counts, fault = run.stdout.readline().rstrip("\n").split(" ", 3)
            assert not fault
            return dict(zip(("split", "turns", "blocks"), map(int, counts), strict=True))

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
    assert plan(*chip, method, tokens, outputs, row, second, gated, invariant)["blocks"] > 0


@pytest.mark.parametrize("method", ["plain 0 0", "fp8 7 0", "int4 7 0"])
@pytest.mark.parametrize("tokens", [5, 16, 64])
def test_a_narrow_projection_fills_the_chip(plan, method, tokens):
    found = plan(*HOPPER, method, tokens, 5120, 17408, 0, 0, 0)
    assert found["split"] and found["blocks"] >= 120


def test_one_round_of_narrow_tiles_takes_turns(plan):
    assert plan(*HOPPER, "fp8 7 0", 16, 12288, 2048, 64, 0, 0) == {
        "split": 0,
        "turns": 1,
        "blocks": 97,
    }
