"""Weights that change in place take effect everywhere: no copy or derived table outlives them."""

from typing import NamedTuple

import pytest

from model_patches.checkpoints import write_random_checkpoint
from tests.engine.harness import FUSED_OPS, ON_GPU, Truth, float32_config, run_engine, sequences
from tests.engine.media import IMAGE, errors_of

pytestmark = pytest.mark.engine

# The same requests after every update, so that anything remembered of them would be used. One
# sequence and six take different kernels, and the longest fills a block of the prefix cache.
NEW = 6
ALONE = {"alone": {"prompt": sequences(12)[0], "new": NEW}}
BATCH = {
    f"text {len(prompt)}": {"prompt": prompt, "new": NEW}
    for prompt in sequences(3, 9, 21, 40, 230, seed=1)
} | {"image": {"prompt": f"{IMAGE}What is this?", "images": [(64, 96)], "new": NEW}}
CHECKS = [
    ("paths_taken", {}),
    ("run", {"requests": ALONE}),
    ("run", {"requests": BATCH}),
    ("paths_taken", {}),
    ("addresses", {}),
]
STAGES = [
    "start",
    "reload_weights",
    "load_weights",
    pytest.param("sleep 1", marks=pytest.mark.gpu),
    pytest.param("sleep 2", marks=pytest.mark.gpu),
]


class Stage(NamedTuple):
    folder: str  # the checkpoint that the engine should now hold
    paths_before: list
    alone: dict
    batch: dict
    paths_after: list
    addresses: dict

    def calls_from_python(self, op):
        before, after = (
            sum(count for _, name, count in rank if name == op)
            for (rank,) in (self.paths_before, self.paths_after)
        )
        return after - before


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    def checkpoint(seed, **form):
        folder, config = tmp_path_factory.mktemp("weights"), float32_config()
        return str(write_random_checkpoint(folder, config, vision=True, seed=seed, **form))

    # A trainer holds each layer's experts stacked.
    first, second, third = checkpoint(0), checkpoint(1), checkpoint(2, fused_experts=True)
    updates = {
        "start": (first, ("addresses", {})),
        "reload_weights": (second, ("reload", {"folder": second})),
        "load_weights": (third, ("load_directly", {"folder": third})),
    }
    if ON_GPU:
        updates["sleep 1"] = third, ("sleep_and_wake", {"level": 1})
        updates["sleep 2"] = second, ("sleep_and_wake", {"level": 2, "folder": second})
    results, (ops,), _ = run_engine(
        first,
        [call for _, update in updates.values() for call in (update, *CHECKS)],
        engine="tests.engine.updating_probe:UpdatingProbe",
        environment={"NVIDIA_TF32_OVERRIDE": "0"},
        dtype="float32",
        max_num_batched_tokens=512,
        limit_mm_per_prompt={"video": 0},
        enable_sleep_mode=ON_GPU,
    )
    assert ops >= FUSED_OPS
    stride = 1 + len(CHECKS)
    return {
        name: Stage(folder, *results[index * stride + 1 : (index + 1) * stride])
        for index, (name, (folder, _)) in enumerate(updates.items())
    }


@pytest.mark.parametrize("name", STAGES)
def test_answers_follow_the_weights(stages, name):
    stage = stages[name]
    truth, answers = Truth(stage.folder), stage.alone["answers"] | stage.batch["answers"]
    for key, request in (ALONE | BATCH).items():
        assert errors_of(truth, request, answers[key]).max() < 1e-4, key


@pytest.mark.parametrize("name", STAGES)
def test_our_kernels_read_the_same_memory(stages, name):
    stage = stages[name]
    assert stage.addresses == stages["start"].addresses
    assert stage.calls_from_python("corex.gdn_prefill") > 0
    # A GPU decodes by replaying the graphs that it captured with the first weights.
    assert (stage.calls_from_python("corex.gdn_replay") == 0) == ON_GPU


def test_the_checkpoints_can_be_told_apart(stages):
    old, answer = Truth(stages["start"].folder), stages["reload_weights"].alone["answers"]["alone"]
    assert errors_of(old, ALONE["alone"], answer).max() > 1
