"""Speculative decoding on our layers. vLLM's CPU runner refuses it, so this needs a GPU."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import NamedTuple

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import (
    BATCH_PROBE,
    Truth,
    dense_config,
    float32_config,
    run_engine,
    sequences,
)
from tests.engine.variants import write_drafter

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

# Four run at a time, so prompts of every length start beside drafts: vLLM pads the one of a single
# token with drafts of its own. The answers cross cache blocks.
PROMPTS = [*sequences(150, 20, 700, 5, 1, 2, 3, 330), sequences(6, seed=5)[0] * 8]
PROMPTS.append([*PROMPTS[2][:650], 1, 2, 3])
CALLS = [("answers", {"prompts": batch, "new": 120}) for batch in (PROMPTS, PROMPTS[:1])]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
FLOAT32 = {"dtype": "float32", "model": "float32"}
# As published: with a vision tower, and so with M-RoPE positions.
DENSE = {"dtype": "float32", "model": "dense", "limit_mm_per_prompt": {"video": 0}}
INVARIANT = {"environment": {"VLLM_BATCH_INVARIANT": "1"}}
MOVES_RINGS = not version("vllm").startswith("0.35.")
ENGINES = {
    "float32": FLOAT32,
    "float32 mtp": FLOAT32 | MTP,
    "float32 plain mtp": FLOAT32 | MTP | {"environment": {"VLLM_USE_COREX_GDN_REPLAY": "0"}},
    "float32 ngram": FLOAT32 | {"speculative_config": NGRAM},
    "dense": DENSE,
    "dense mtp": DENSE | MTP,
    "invariant": INVARIANT,
    "invariant mtp": INVARIANT | MTP,
    "mtp": MTP,
}


class Run(NamedTuple):
    answers: list
    errors: torch.Tensor


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafts")
    folders = {}
    configs = {"float32": float32_config(), "dense": dense_config(), "tiny": text_config("tiny")}
    for model, config in configs.items():
        source = write_random_checkpoint(
            root / model, config, dtype=torch.bfloat16, vision=model == "dense"
        )
        folders[model] = write_drafter(source, root / f"{model}-mtp")
    common = {"enable_trace_replay": False, "disable_log_stats": False, "engine": BATCH_PROBE}
    common |= {"max_num_seqs": 4, "max_num_batched_tokens": 256}

    def start(model="tiny", **options):
        calls = CALLS + [("drafts", {})] * ("speculative_config" in options)
        return run_engine(folders[model], calls, **common | options)

    with ThreadPoolExecutor(len(ENGINES)) as pool:
        futures = {name: pool.submit(start, **options) for name, options in ENGINES.items()}
        truths = {model: Truth(folder) for model, folder in folders.items()}

        def finished(name):
            (batch, alone, *drafts), (ops,), log = futures[name].result()
            for drafted, accepted in drafts:
                print(f"{name}: {accepted} of {drafted} drafts accepted")
                assert 20 < accepted < drafted - 20, "drafts must be both accepted and rejected"
                is_plain = "GDN states are written on every step" in log
                assert is_plain == ("environment" in ENGINES[name] or not MOVES_RINGS)
                assert ("corex.gdn_verify" if is_plain else "corex.gdn_replay") in ops
            assert ("the MTP drafter runs on our layers" in log) == ("mtp" in name)
            truth = truths[ENGINES[name].get("model", "tiny")]
            return Run(batch + alone, truth.of_answers(batch + alone))

        yield finished


@pytest.mark.parametrize("name", ["float32 mtp", "float32 plain mtp", "float32 ngram", "dense mtp"])
def test_rejected_drafts(runs, name):
    drafted, plain = runs(name), runs(ENGINES[name]["model"])
    assert [a["tokens"] for a in drafted.answers] == [a["tokens"] for a in plain.answers]
    assert drafted.errors.max() < 1e-4


def test_in_invariant_mode_drafts_change_no_bit(runs):
    for drafted, plain in zip(
        runs("invariant mtp").answers, runs("invariant").answers, strict=True
    ):
        assert (drafted["tokens"], drafted["logprobs"]) == (plain["tokens"], plain["logprobs"])


def test_in_half_precision_drafts_cost_no_accuracy(runs):
    assert runs("mtp").errors.mean() <= 1.25 * runs("invariant").errors.mean()
