"""Under VLLM_BATCH_INVARIANT=1 a request gives the same bits in any batch, however it is cut."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import (
    BATCH_PROBE,
    FORGET,
    INVARIANT_OPS,
    ON_GPU,
    Truth,
    run_engine,
    sequences,
)

pytestmark = pytest.mark.engine

(PROMPT,), NEW = sequences(700), 12
# The neighbours before it use up part of a step's tokens, which moves its cuts.
BATCHES = {
    1: [PROMPT],
    2: [*sequences(77, seed=1), PROMPT],
    9: [*sequences(1, 5, 33, 2, 310, 16, 9, 3, seed=2), PROMPT],
    64: [*sequences(*[3, 1, 7] * 21, seed=3), PROMPT],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """On a GPU in half precision, and wide enough for both kernels of the projections."""
    sizes = {"linear_num_key_heads": 4, "linear_num_value_heads": 8} if ON_GPU else {}
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    folder = write_random_checkpoint(
        tmp_path_factory.mktemp("tiny"), text_config("tiny", **sizes), dtype=dtype
    )
    calls = [("rescore", {"prompt": PROMPT[:150], "new": 100})]
    for batch in BATCHES.values():
        calls += [FORGET, ("answers", {"prompts": batch, "new": NEW})]
    (rescored, *batches, (cached,)), (ops,), _ = run_engine(
        folder,
        [*calls, ("answers", {"prompts": [PROMPT], "new": NEW})],
        environment={"VLLM_BATCH_INVARIANT": "1"},
        engine=BATCH_PROBE,
        dtype=str(dtype).removeprefix("torch."),
        max_num_seqs=64,
        max_num_batched_tokens=600,
    )
    assert ops >= INVARIANT_OPS
    answers = {size: batch[-1] for size, batch in zip(BATCHES, batches[1::2], strict=True)}
    return answers, cached, rescored, Truth(folder)


@pytest.mark.parametrize("size", [2, 9, 64])
def test_results_depend_on_neighbours(run, size):
    assert run[0][size] == run[0][1]


def test_a_cache_hit_changes_no_bit(run):
    answers, cached, *_ = run
    assert cached["cached"] > 0 and cached | {"cached": 0} == answers[1]


def test_decoding_and_prefill_give_the_same_bits(run):
    decoded, prefilled = run[2]
    assert decoded == prefilled


def test_the_result_is_transformers(run):
    errors = run[3].of_answer(run[0][1])
    # In half precision, the tolerance of `corex-ops verify`.
    assert errors.mean() < 0.1 if ON_GPU else errors.max() < 1e-4
