"""The portable kernels' GPU build, with warps of 64 and 32 KiB of shared memory, on fibers."""

import re
import sys
from pathlib import Path

import pytest

from tests.portability.environments import FOLDER, ROOT, build_library, run

pytestmark = pytest.mark.compat

# The others expect the CPU's errors for bad indices, or would take the fibers too long.
OP_TESTS = {
    "every_op": "matches_its_reference or (idle_rank and kernel)",
    "linear": "",
    "norm": "",
    "norm_parts": "",
    "moe": "",
    "sorted_experts": "",
    "gdn": "",
    "gdn_parts": "",
    "gdn_prefill": "",
    "gdn_verify": "",
    "attention": "",
    "paged_attention": "",
    "kv_cache": "",
    "quantized": "",
    "invariance": "",
}


@pytest.fixture(scope="module")
def library():
    home = FOLDER / "emulated-corex"
    for folder in "bin", "lib":
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "bin" / "clang++").unlink(missing_ok=True)
    (home / "bin" / "clang++").symlink_to(Path(__file__).parent / "warp64" / "clang++")
    (home / "lib" / "libcudart.a").write_text("!<arch>\n")  # runtime.cpp has all of it
    return build_library("warp64", COREX_HOME=home)[0]


@pytest.mark.parametrize("family", OP_TESTS)
def test_the_op_tests_pass(library, family):
    selection = "-m", "not gpu and not large", "-k", OP_TESTS[family]
    command = sys.executable, "-m", "pytest", "-q", f"tests/ops/test_{family}.py", *selection
    output = run(*command, cwd=ROOT, COREX_LIBRARY=library, COREX_TEST_EXAMPLES=8)
    assert int(re.search(r"(\d+) launches on the emulated GPU", output)[1]) > 0


def test_a_chip_with_another_warp_width_gets_no_kernels(library):
    code = "import torch, corex_ops; corex_ops.topk_softmax(torch.ones(1, 4), 2, True)"
    variables = {"COREX_LIBRARY": library, "EMULATED_WARP_SIZE": 32}
    output = run(sys.executable, "-c", code, cwd=ROOT, check=False, **variables)
    assert "no kernels for this GPU; it was built for [ivcore10]" in output
