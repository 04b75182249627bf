"""The CPU platform's draws by our op, beside those of vLLM's own steps."""

import pytest

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import BATCH_PROBE, ON_GPU, run_engine, sequences

pytestmark = [pytest.mark.engine, pytest.mark.skipif(ON_GPU, reason="needs the CPU platform")]

(PROMPT,) = sequences(9)
CUTS = [{"top_k": 3}, {"top_p": 0.8, "temperature": 0.9}, {"top_k": 4, "presence_penalty": 1.5}]
DRAWS = 60


def draws(cut):
    options = [cut | {"seed": seed, "max_tokens": 1} for seed in range(DRAWS)]
    return "sampled", {"prompts": [PROMPT] * DRAWS, "options": options}


def test_the_same_tokens_are_kept_with_the_same_probabilities(tmp_path):
    folder = write_random_checkpoint(tmp_path, text_config("tiny"))
    calls = [*map(draws, [*CUTS, {"temperature": 0}]), ("paths_taken", {})]
    off = "set_flags", {"values": {"_USE_COREX_SAMPLER": False}}
    results, _, _ = run_engine(
        folder,
        [*calls, off, *calls],
        engine=BATCH_PROBE,
        dtype="float32",
        logprobs_mode="processed_logprobs",
    )
    (*ours, (taken,)), (*theirs, (others,)) = results[: len(calls)], results[len(calls) + 1 :]
    assert ["corex.sample" in str(paths) for paths in (taken, others)] == [True, False]
    for cut, own, expected in zip([*CUTS, {"top_k": 1}], ours, theirs, strict=True):
        own, expected = ({a["tokens"][-1]: a["logprobs"][0] for a in s} for s in (own, expected))
        shared = own.keys() & expected.keys()
        assert len(shared) >= cut.get("top_k", 2) and len(own) <= cut.get("top_k", DRAWS)
        assert all(abs(own[token] - expected[token]) < 1e-5 for token in shared)
