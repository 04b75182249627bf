"""The portable kernels' GPU build, with warps of 64 and 32 KiB of shared memory, on fibers."""

import re
import sys
from pathlib import Path

import pytest

from tests.portability.environments import FOLDER, ROOT, build_library, run

pytestmark = pytest.mark.compat

FAMILIES = "every_op attention gdn gdn_parts gdn_prefill gdn_verify kv_cache linear norm norm_parts"
TESTS = [f"test_{family}.py" for family in [*FAMILIES.split(), "paged_attention", "sorted_experts"]]
TESTS += ["test_gdn_replay.py::test_steps_are_plain_decoding"]
TESTS += ["test_sampling.py::test_mixed_batches", "test_offers.py::test_mixed_batches"]
TESTS += ["test_attention_decode.py::test_attention_decode"]
TESTS += ["test_fp8_cache.py::test_writes_round_to_even_and_saturate"]
TESTS += ["test_fp8_cache.py::test_attention_against_float64"]
TESTS += ["test_quantized.py::test_linear", "test_quantized.py::test_fused_moe"]
TESTS += [f"test_moe.py::test_{op}" for op in ("topk_softmax", "experts_up")]
# These do not run our kernels, or would take the fibers too long.
LEFT_OUT = "opcheck or reference] or reference- or arrival or carried"
# These take the tensors for a CPU's, and so expect errors where a GPU gives NaN.
LEFT_OUT += " or raise or refused or bad_checkpoint or own_slot or wrong_batch or past_the_cache"


@pytest.fixture(scope="module")
def library():
    home = FOLDER / "emulated-corex"
    for folder in "bin", "lib":
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "bin" / "clang++").unlink(missing_ok=True)
    (home / "bin" / "clang++").symlink_to(Path(__file__).parent / "warp64" / "clang++")
    (home / "lib" / "libcudart.a").write_text("!<arch>\n")  # runtime.cpp has all of it
    return build_library("warp64", COREX_HOME=home)[0]


def test_the_op_tests_pass(library):
    selection = "-m", "not gpu and not large", "-k", f"not ({LEFT_OUT})"
    command = sys.executable, "-m", "pytest", "-q", *(f"tests/ops/{name}" for name in TESTS)
    output = run(*command, *selection, cwd=ROOT, COREX_LIBRARY=library, COREX_TEST_EXAMPLES=5)
    assert int(re.search(r"(\d+) launches on the emulated GPU", output)[1]) > 1000


def test_a_chip_with_another_warp_width_gets_no_kernels(library):
    code = "import torch, corex_ops; corex_ops.topk_softmax(torch.ones(1, 4), 2, True)"
    variables = {"COREX_LIBRARY": library, "EMULATED_WARP_SIZE": 32}
    output = run(sys.executable, "-c", code, cwd=ROOT, check=False, **variables)
    assert "no kernels for this GPU; it was built for [ivcore10]" in output
