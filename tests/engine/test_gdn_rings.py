"""GDN states with rings, wherever vLLM keeps, copies or drops them."""

import pytest

from model_patches.checkpoints import write_random_checkpoint
from tests.engine.harness import FORGET, ON_GPU, Truth, float32_config, run_engine, sequences

pytestmark = pytest.mark.engine

BLOCK = 192
OPTIONS = {"dtype": "float32", "block_size": BLOCK, "max_num_batched_tokens": 300}
STEPPING = "tests.engine.stepping_probe:SteppingProbe"
PLAIN = "GDN states are written on every step"
# After a prompt of 179 tokens, a ring holds five entries at the end of the first block.
(PROMPT, LONG_PROMPT), (FORCED, LONG_FORCED) = sequences(179, 5), sequences(30, 2500, seed=1)
ENDINGS = {
    "a prompt": [*PROMPT, *FORCED[:20], *range(40)],
    "one token": [*PROMPT, *FORCED][: BLOCK + 1],
    "a prompt past a checkpoint": [*PROMPT, *FORCED[:20], *range(250)],
}
# Prompts of one token, and pieces of long ones, come while others decode with rings of any length.
CROWD = {
    f"{i}": {"prompt": prompt, "new": 9 + 7 * i % 23}
    for i, prompt in enumerate(sequences(7, 1, 185, 30, 1, 420, 2, 1, 190, 350, seed=2))
}


def answer(prompt, forced):
    return "answer", {"prompt": prompt, "new": len(forced), "forced": forced}


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return Truth(write_random_checkpoint(tmp_path_factory.mktemp("rings"), float32_config()))


@pytest.fixture(scope="module")
def run(truth):
    """vLLM's own option must change nothing."""
    calls = {"first": answer(PROMPT, FORCED), "paths": ("paths_taken", {})}
    calls |= {name: answer(prompt, FORCED[:12]) for name, prompt in ENDINGS.items()}
    calls["the checkpoint"] = answer([*ENDINGS["a prompt past a checkpoint"][:400], 7], FORCED)
    calls |= {"crowd": ("run", {"requests": CROWD}), "forget": FORGET}
    calls["long"] = answer(LONG_PROMPT, LONG_FORCED)
    options = OPTIONS | {"engine": STEPPING, "max_num_seqs": 4, "use_replayssm": True}
    results, _, log = run_engine(truth.folder, list(calls.values()), **options)
    return dict(zip(calls, results, strict=True)) | {"log": log}


def test_rings_are_what_runs(run):
    paths = {path for _, path, _ in run["paths"][0]}
    assert {"corex.gdn_replay", "corex.gdn_settle"} <= paths and "corex.gdn_decode" not in paths
    assert PLAIN not in run["log"]


@pytest.mark.parametrize("name", ENDINGS)
def test_a_hit_on_a_state_that_decoding_left(run, truth, name):
    assert run[name]["cached"] == BLOCK
    assert truth.of_answers([run["first"], run[name]]).max() < 1e-4


def test_a_hit_on_a_checkpoint(run, truth):
    assert run["the checkpoint"]["cached"] == 2 * BLOCK
    assert truth.of_answer(run["the checkpoint"]).max() < 1e-4


def test_decodes_beside_prompts_in_reused_slots(run, truth):
    steps = [list(step.values()) for step in run["crowd"]["steps"]]
    with_decodes = [step for step in steps if any(first and n == 1 for first, n in step)]
    assert any([0, 1] in step for step in with_decodes), "a prompt of one token"
    assert any(first and n > 1 for step in with_decodes for first, n in step), "a later piece"
    assert truth.of_answers(run["crowd"]["answers"].values()).max() < 1e-4


def test_thousands_of_steps(run, truth):
    assert truth.of_answer(run["long"]).max() < 1e-4


def test_without_prefix_caching(truth):
    options = OPTIONS | {"engine": STEPPING, "max_num_seqs": 4, "enable_prefix_caching": False}
    (crowd,), (ops,), _ = run_engine(truth.folder, [("run", {"requests": CROWD})], **options)
    assert "corex.gdn_replay" in ops
    assert truth.of_answers(crowd["answers"].values()).max() < 1e-4


def test_the_flag_gives_plain_states(truth):
    environment = {"VLLM_USE_COREX_GDN_REPLAY": "0"}
    (first,), (ops,), log = run_engine(
        truth.folder, [answer(PROMPT, FORCED)], environment=environment, **OPTIONS
    )
    assert "corex.gdn_decode" in ops and not ops & {"corex.gdn_replay", "corex.gdn_settle"}
    assert log.count(f"{PLAIN}: VLLM_USE_COREX_GDN_REPLAY is off") == 1
    assert truth.of_answer(first).max() < 1e-4


@pytest.mark.skipif(ON_GPU, reason="rings are a GPU's default")
def test_a_cpu_keeps_plain_states_by_default_and_says_nothing(truth):
    environment = {"VLLM_USE_COREX_GDN_REPLAY": ""}
    (first,), (ops,), log = run_engine(
        truth.folder, [answer(PROMPT, FORCED)], environment=environment, **OPTIONS
    )
    assert "corex.gdn_decode" in ops and "corex.gdn_replay" not in ops and PLAIN not in log
    assert truth.of_answer(first).max() < 1e-4
