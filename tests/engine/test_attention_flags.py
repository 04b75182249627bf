"""In one engine, each attention path runs, and the result holds."""

import pytest

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.dispatch import table
from tests.engine.harness import ON_GPU, Truth, run_engine, sequences

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(ON_GPU, reason="a GPU picks its backend at load"),
]

# Each flag goes off in turn, and stays off.
PATHS = {
    None: table.PAGED_ATTENTION,
    "_USE_COREX_FUSED_PAGED_PREFILL": table.GATHER_SDPA,
    "_USE_COREX_PAGED_KV_GATHER": table.TORCH,
}


def test_each_path_runs_and_the_result_holds(tmp_path):
    folder, batch = write_random_checkpoint(tmp_path, text_config("odd")), sequences(9, 138, 21)
    calls = []
    for name in PATHS:
        calls.append(("set_flags", {"values": {name: False} if name else {}}))
        calls += [("score", {"sequences": batch, "new": 4}), ("paths_taken", {})]
    results, _, _ = run_engine(folder, calls, dtype="float32", max_num_batched_tokens=100)
    truth = Truth(folder)
    for path, scores, (taken,) in zip(PATHS.values(), results[1::3], results[2::3], strict=True):
        ran, is_fused = {(step, name) for step, name, _ in taken}, path == table.PAGED_ATTENTION
        assert {name for step, name in ran if step == "attention"} == (
            set() if is_fused else {path.name}
        )
        for kind in "decode", "prefill":
            assert ((f"attention {kind}", f"corex.attention_{kind}") in ran) == is_fused
        assert truth.of_scores(batch, scores).max() < 1e-4
