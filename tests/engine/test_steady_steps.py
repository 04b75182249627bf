"""Decode steps that reuse the host's work on the last one give the bits of steps that do not."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import BATCH_PROBE, run_engine, sequences
from tests.engine.variants import write_drafter

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

# The answers cross the ends of blocks, each at its own step.
PROMPTS, NEW = sequences(5, 130, 333), 700
(FORCED,) = sequences(NEW, seed=1)
ANSWERS = [("answers", {"prompts": batch, "new": NEW}) for batch in (PROMPTS, PROMPTS[:1])]
# The second finds in the cache a state that the first saved while it decoded.
CONTINUED = [
    ("answer", {"prompt": PROMPTS[0], "new": NEW, "forced": FORCED}),
    ("answer", {"prompt": PROMPTS[0] + FORCED, "new": 4}),
]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
ENGINES = {
    "plain": (ANSWERS + CONTINUED, {}),
    "mtp": (ANSWERS, MTP | {"enable_trace_replay": False}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each engine, with the flag on and then off: the answers, and how many steps reused."""
    root = tmp_path_factory.mktemp("steady")
    source = write_random_checkpoint(root / "model", text_config("tiny"), dtype=torch.bfloat16)
    folder = write_drafter(source, root / "drafter")

    def start(calls, options):
        both = []
        for is_on in (True, False):
            both += [
                ("set_flags", {"values": {"_USE_COREX_STEADY_STEPS": is_on}}),
                *calls,
                ("paths_taken", {}),
            ]
        results, _, _ = run_engine(folder, both, engine=BATCH_PROBE, max_num_seqs=4, **options)
        halves = results[1 : len(both) // 2], results[len(both) // 2 + 1 :]
        return [
            (answers, sum(n for _, name, n in taken if name == "reused"))
            for *answers, (taken,) in halves
        ]

    with ThreadPoolExecutor() as pool:
        return dict(
            zip(ENGINES, pool.map(start, *zip(*ENGINES.values(), strict=True)), strict=True)
        )


@pytest.mark.parametrize("engine", ENGINES)
def test_the_same_bits(runs, engine):
    (answers, reused), (expected, never) = runs[engine]
    assert reused > 100 and never == 0
    assert answers == expected


def test_a_state_saved_while_decoding_is_found(runs):
    (answers, _), _ = runs["plain"]
    assert answers[-1]["cached"] > len(PROMPTS[0])
