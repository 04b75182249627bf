"""Text, images and videos that compete for a small cache still get transformers' answers."""

import pytest
import torch

from model_patches.checkpoints import write_random_checkpoint
from model_patches.checkpoints.tokenizer import SPECIAL_IDS
from tests.engine.harness import FUSED_OPS, Truth, float32_config, run_engine, sequences
from tests.engine.media import IMAGE, VIDEO, errors_of

pytestmark = pytest.mark.engine

# A request holds a block for each 192 tokens and at least three for GDN states. Prompts end just
# short of a block, so the scheduler fills the cache with requests that then all outgrow it.
BLOCK, NEW = 192, 24
OPTIONS = {"block_size": BLOCK, "num_gpu_blocks_override": 32, "max_num_batched_tokens": 300}
OPTIONS |= {"max_model_len": 1024, "dtype": "float32", "disable_log_stats": False}
OPTIONS |= {"limit_mm_per_prompt": {"image": 3, "video": 2}}

PREFIX, LONG = sequences(2 * BLOCK, 3 * BLOCK - 8)
ENDINGS = sequences(30, *range(BLOCK - 9, BLOCK - 5), seed=1)
STRANGERS = sequences(50, *range(BLOCK - 12, BLOCK - 6), seed=2)


def ask(prompt, **more):
    return {"prompt": prompt, "new": NEW} | more


FIRST = {"first": ask(PREFIX + ENDINGS[0])}
FOLLOWERS = {f"follower {i}": ask(PREFIX + ending) for i, ending in enumerate(ENDINGS[1:])}
CROWD = {
    "aborted in decode": ask(STRANGERS[0], abort="in decode"),
    **FOLLOWERS,
    "aborted in prefill": ask(LONG, abort="in prefill"),
    "retry": ask(LONG),
    **{f"stranger {i}": ask(prompt) for i, prompt in enumerate(STRANGERS[1:])},
}
# Shapes are (height, width) and (frames, height, width). No two axes are alike.
MIXED = {
    "text": ask(sequences(9, seed=3)[0]),
    "image": ask(f"{IMAGE}What is this?", images=[(64, 160)]),
    "video": ask(f"Watch {VIDEO} closely.", videos=[(6, 64, 128)]),
    "three images": ask(f"{IMAGE}, {IMAGE}{IMAGE}?", images=[(96, 64), (64, 160), (100, 210)]),
    "more text": ask(sequences(150, seed=4)[0]),
    "image and videos": ask(
        f"{VIDEO}, {IMAGE} or {VIDEO}?", images=[(160, 96)], videos=[(4, 96, 64), (8, 64, 160)]
    ),
    "large image": ask(f"{'Look here. ' * 8}{IMAGE}!", images=[(448, 576)]),
}
# Each image gives 180 tokens.
GALLERY = {f"picture {i}": ask(f"{IMAGE}Why?", images=[(384 + i, 480)], new=12) for i in range(8)}
ROUNDS = {"first": FIRST, "crowd": CROWD, "mixed": MIXED, "gallery": GALLERY}


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return Truth(write_random_checkpoint(folder, float32_config(), vision=True))


@pytest.fixture(scope="module")
def rounds(truth):
    calls = []
    for requests in ROUNDS.values():
        calls += [("run", {"requests": requests}), ("counters", {})]
    results, (ops,), _ = run_engine(
        truth.folder,
        calls,
        engine="tests.engine.stepping_probe:SteppingProbe",
        environment={"NVIDIA_TF32_OVERRIDE": "0"},
        **OPTIONS,
    )
    assert ops >= FUSED_OPS | {"corex.gdn_prefill"}
    pairs = zip(ROUNDS, results[::2], results[1::2], strict=True)
    return {name: run | {"counters": counters} for name, run, counters in pairs}


def pieces(run, name):
    return [step[name] for step in run["steps"] if name in step]


def test_followers_start_after_the_cached_prefix(rounds):
    crowd = rounds["crowd"]
    assert pieces(rounds["first"], "first")[0][0] == 0
    assert [pieces(crowd, name)[0][0] for name in FOLLOWERS] == [len(PREFIX)] * len(FOLLOWERS)
    assert crowd["counters"]["vllm:prefix_cache_hits"] >= len(PREFIX) * len(FOLLOWERS)


def test_a_prompt_is_cut_and_its_pieces_share_steps_with_decodes(rounds):
    steps = [step for step in rounds["crowd"]["steps"] if step.get("retry", (0, 0))[1] > 1]
    assert len(steps) > 1
    assert any(count == 1 for step in steps for _, count in step.values())


@pytest.mark.parametrize(("name", "before"), [("crowd", "first"), ("gallery", "mixed")])
def test_requests_are_preempted_while_they_decode(rounds, name, before):
    run = rounds[name]
    assert any(decoded > 0 and victim in run["answers"] for victim, decoded in run["preempted"])
    now, earlier = (rounds[each]["counters"]["vllm:num_preemptions"] for each in (name, before))
    assert now > earlier


def test_aborts_land_inside_a_prefill_and_inside_a_decode(rounds):
    endings = rounds["crowd"]["endings"]
    prefill, decode = endings["aborted in prefill"], endings["aborted in decode"]
    assert prefill["status"] == decode["status"] == "FINISHED_ABORTED"
    assert 0 < prefill["computed"] < len(LONG) and prefill["decoded"] == 0
    assert 0 < decode["decoded"] < NEW


def test_images_videos_and_text_share_a_step(rounds):
    mixed = rounds["mixed"]
    assert mixed["steps"][0].keys() >= {"text", "image", "video", "three images"}


def test_a_prompt_is_cut_inside_an_image(rounds):
    mixed = rounds["mixed"]
    tokens = mixed["answers"]["large image"]["tokens"]
    cut, _ = pieces(mixed, "large image")[1]
    assert tokens[cut - 1] == tokens[cut] == SPECIAL_IDS["<|image_pad|>"]


@pytest.mark.parametrize("name", ROUNDS)
def test_survivors_match_transformers(rounds, truth, name):
    answers = rounds[name]["answers"]
    survivors = {key: request for key, request in ROUNDS[name].items() if "abort" not in request}
    assert answers.keys() == survivors.keys()
    for key, request in survivors.items():
        errors = errors_of(truth, request, answers[key])
        assert len(errors) == request["new"] and errors.max() < 1e-4, key


@pytest.mark.parametrize("name", ["image", "video"])
def test_plain_positions_would_not_match(rounds, truth, name):
    """Or the test above would say nothing about M-RoPE."""
    answer = rounds["mixed"]["answers"][name]
    plain = torch.arange(len(answer["tokens"])).expand(3, 1, -1)
    assert errors_of(truth, MIXED[name], answer, position_ids=plain).max() > 1e-2
