"""The other op tests run on the CPU's best instruction set. These force each of the rest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import corex_ops
from corex_ops import _library
from tests.tensors import Maker

ROOT = Path(__file__).parents[2]
# The ops that have vector kernels.
FAMILIES = (
    "linear norm norm_parts moe sorted_experts quantized gdn gdn_prefill gdn_verify "
    "paged_attention invariance"
)
FEATURES = {
    "avx2": {"avx2", "fma"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx512_bf16": {"avx512bw", "avx512_bf16"},
}


def python(isa, *arguments):
    variables = {"COREX_TEST_EXAMPLES": "6"} | os.environ | {"COREX_CPU_ISA": isa}
    command = sys.executable, *arguments
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def test_every_set_that_the_cpu_has_is_on_offer():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = [name for name, needed in FEATURES.items() if needed <= flags]
    assert {*expected, "portable"} == set(_library.INSTRUCTION_SETS)
    assert _library.INSTRUCTION_SETS[-1] == "portable"


def test_forcing_a_set_changes_the_kernel():
    """Each has its own order of summation, and so its own last bits."""
    make, results = Maker("cpu", torch.float32), set()
    x, weight = make(4, 2048), make(64, 2048)
    sets = {name.removesuffix("_bf16") for name in _library.INSTRUCTION_SETS}
    try:
        for name in sets:
            assert _library._handle.corex_use_instruction_set(name.encode())
            results.add(corex_ops.linear(x, [weight]).numpy().tobytes())
    finally:
        _library._handle.corex_use_instruction_set(_library.INSTRUCTION_SET.encode())
    assert len(results) == len(sets)


@pytest.mark.parametrize("isa", _library.INSTRUCTION_SETS[1:])
def test_the_op_tests_pass(isa):
    files = [f"tests/ops/test_{family}.py" for family in FAMILIES.split()]
    selection = "-m", "not gpu and not large", "-k", "not (reference] or reference- or compiles)"
    run = python(isa, "-m", "pytest", "-q", *files, *selection)
    assert run.returncode == 0 and re.search(r"\d{3} passed", run.stdout), run.stdout


def test_a_set_that_the_cpu_lacks_is_an_error():
    lacking = next(name for name in [*FEATURES, "neon"] if name not in _library.INSTRUCTION_SETS)
    message = f"COREX_CPU_ISA is {lacking!r}; expected one that this CPU has: "
    message += ", ".join(_library.INSTRUCTION_SETS)
    assert f"ValueError: {message}" in python(lacking, "-c", "import corex_ops").stderr
    doctor = python(lacking, "-m", "model_patches.tools.cli.main", "doctor")
    assert doctor.returncode == 1 and "unset COREX_CPU_ISA" in doctor.stdout
