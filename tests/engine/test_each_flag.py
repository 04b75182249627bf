"""In one engine, each MoE, GDN and norm flag's path runs, and the result holds."""

import pytest

from model_patches import flags
from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.dispatch import table
from tests.engine.harness import ON_GPU, Truth, run_engine, sequences

pytestmark = pytest.mark.engine

DIRECT, GROUPED = "_USE_COREX_MOE_DIRECT_ROUTED", "_USE_COREX_BATCHED_GEMM"
GATHER, NAIVE = "_USE_COREX_MOE_WEIGHT_GATHER", "_USE_NAIVE_BATCHED_MOE"
SETTINGS = {
    "default": {},
    "in steps": {"_USE_IX_FUSED_MOE": False, "_USE_COREX_GDN_PACKED_DECODE": False},
    "grouped": {DIRECT: False},
    "gathered": {DIRECT: False, GROUPED: False},
    "masked": {DIRECT: False, GROUPED: False, GATHER: False, NAIVE: True},
}
# For each flag, the setting in which its path is the best one, and the step that has it.
WHERE = {
    "_USE_IX_FUSED_MOE": ("default", "MoE block"),
    "_USE_COREX_MOE_TOPK_SOFTMAX": ("in steps", "routing"),
    DIRECT: ("in steps", "experts"),
    GROUPED: ("grouped", "experts"),
    "_USE_COREX_MOE_INDEX_COMBINE": ("grouped", "sorting"),
    GATHER: ("gathered", "experts"),
    NAIVE: ("masked", "experts"),
    "_USE_COREX_MOE_EXACT_REDUCE": ("in steps", "reduction"),
    "_USE_COREX_GDN_CAUSAL_CONV": ("in steps", "GDN convolution"),
    "_USE_COREX_GDN_PACKED_DECODE": ("default", "GDN block"),
    "_USE_COREX_GDN_BETA_DECAY": ("in steps", "GDN decode"),
    "_USE_COREX_GDN_QK_MAP": ("in steps", "GDN decode"),
    "_USE_COREX_GDN_CHUNK_RECURRENT": ("default", "GDN prefill"),
    "_USE_COREX_GDN_GATED_NORM": ("in steps", "GDN norm"),
    "_USE_COREX_ATTN_HEAD_RMS_NORM": ("default", "attention prefill"),
    "_USE_COREX_LINEAR": ("default", "projections"),
}
BATCH = sequences(9, 80, 21)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each setting: the largest error of a log-probability, and the steps' paths."""
    folder = write_random_checkpoint(tmp_path_factory.mktemp("odd"), text_config("odd"))
    calls = []
    for changes in SETTINGS.values():
        calls.append(
            ("set_flags", {"values": {n: flags.FLAGS[n].default for n in WHERE} | changes})
        )
        calls += [("score", {"sequences": BATCH, "new": 4}), ("paths_taken", {})]
    # A CUDA graph would keep the paths of its capture.
    plain = {"VLLM_USE_COREX_GDN_REPLAY": "0"}  # Rings are settled at load, with the cache.
    results, _, _ = run_engine(
        folder, calls, dtype="float32", enforce_eager=True, environment=plain
    )
    truth = Truth(folder)
    return {
        setting: (truth.of_scores(BATCH, scores).max(), {(step, path) for step, path, _ in taken})
        for setting, scores, (taken,) in zip(SETTINGS, results[1::3], results[2::3], strict=True)
    }


@pytest.mark.parametrize("name", WHERE)
def test_its_path_runs_and_the_result_holds(runs, name):
    setting, step = WHERE[name]
    error, taken = runs[setting]
    path = next(path for path in table.PATHS[step] if name in path.flags)
    if ON_GPU and setting in ("grouped", "gathered", "masked"):
        step, path = "experts", table.ENGINE  # There vLLM's own kernel comes before these.
    assert (step, path.name) in taken
    assert error < 1e-4
