"""Rings under drafts, with vLLM's own kernels moving the states. `test_speculation` has a GPU's."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import ON_GPU, Truth, run_engine, sequences
from tests.engine.variants import write_drafter

mamba_utils = pytest.importorskip("vllm.model_executor.layers.mamba.mamba_utils")
pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(ON_GPU, reason="needs the CPU platform"),
    pytest.mark.skipif(not hasattr(mamba_utils, "get_positional_copy_spec"), reason="no rings"),
]

BLOCK = 128
# Three run at a time, so the last ones start beside drafts. Four cross a block while they decode.
PROMPTS = sequences(BLOCK - 19, BLOCK - 9, BLOCK - 2, 1, BLOCK - 12)


def test_drafts_across_blocks_and_hits_on_what_they_left(tmp_path):
    source = write_random_checkpoint(tmp_path / "model", text_config("tiny"), dtype=torch.bfloat16)
    folder = write_drafter(source, tmp_path / "drafter")
    (first, later), (drafted, accepted), slots, (paths,) = run_engine(
        folder,
        [
            ("two_turns", {"prompts": PROMPTS, "new": 30}),
            ("drafts", {}),
            ("slots_for_drafts", {}),
            ("paths_taken", {}),
        ],
        engine="tests.engine.interpreted_probe:InterpretedProbe",
        environment={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "-1"},
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        dtype="float32",
        block_size=BLOCK,
        max_num_seqs=3,
        max_num_batched_tokens=256,
        enable_trace_replay=False,
        disable_log_stats=False,
    )[0]
    assert 20 < accepted < drafted - 20, "drafts must be both accepted and rejected"
    taken = {path for _, path, _ in paths}
    assert (
        slots == 0 and taken >= {"corex.gdn_replay", "reused"} and "corex.gdn_verify" not in taken
    )
    assert [answer["cached"] for answer in later] == [BLOCK, BLOCK, BLOCK, 0, BLOCK]
    assert Truth(folder).of_answers(first + later).max() < 1e-4
