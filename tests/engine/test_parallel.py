"""Several ranks over gloo, in float32, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.client import complete, serve_our_layers
from tests.engine.harness import (
    BATCH_PROBE,
    FORGET,
    FUSED_OPS,
    INVARIANT_OPS,
    ON_GPU,
    Truth,
    dense_config,
    run_engine,
    sequences,
)

pytestmark = [pytest.mark.engine, pytest.mark.skipif(ON_GPU, reason="needs the CPU platform")]

BATCH = sequences(9, 138, 258, 21)
FLOAT32 = {"dtype": "float32", "max_num_batched_tokens": 200}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Fewer KV heads than ranks, experts that do not divide evenly, and attention on each stage."""
    config = text_config("tiny", num_key_value_heads=1, num_experts=7, full_attention_interval=2)
    return write_random_checkpoint(tmp_path_factory.mktemp("ranks"), config)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_parallel_size": 2}, id="tensor"),
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, id="expert"),
        pytest.param({"pipeline_parallel_size": 2}, id="pipeline"),
    ],
)
def test_two_ranks(folder, options):
    calls = [("score", {"sequences": batch, "new": 8}) for batch in (BATCH, BATCH[:1])]
    (together, alone), ranks, _ = run_engine(folder, calls, **FLOAT32 | options)
    assert [ops >= FUSED_OPS | {"corex.gdn_prefill"} for ops in ranks] == [True, True]
    assert Truth(folder).of_scores(BATCH + BATCH[:1], together + alone).max() < 1e-4


@pytest.mark.parametrize("kind", ["sliced experts", "split experts", "dense"])
def test_an_all_reduce_takes_the_next_norm_where_stock_would(folder, tmp_path, kind):
    """Only up to `MOST_TOKENS`, so that one engine has both ways."""
    folder = write_random_checkpoint(tmp_path, dense_config()) if kind == "dense" else folder
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": kind == "split experts"}
    options["worker_extension_cls"] = "tests.engine.fusing_worker.FusingWorker"
    calls = [("score", {"sequences": BATCH, "new": 8}), FORGET]
    calls += [("generate", {"prompts": BATCH[:1], "new": 3}), ("paths_taken", {})]
    (scores, _, _, ranks), _, _ = run_engine(folder, calls, **FLOAT32 | options)
    assert Truth(folder).of_scores(BATCH, scores).max() < 1e-4
    norms = 4 * (2 if kind == "dense" else 1)  # A router takes its own.
    fused = [count for rank in ranks for step, _, count in rank if step == "all-reduce"]
    assert fused == [3 * norms] * 2


def test_batch_invariance_on_four_ranks(tmp_path):
    """With two, a sum has only one order."""
    folder = write_random_checkpoint(tmp_path, text_config("tiny", linear_num_key_heads=4))
    together, alone = (("answers", {"prompts": batch, "new": 4}) for batch in (BATCH, BATCH[-1:]))
    (batch, _, solo), ranks, _ = run_engine(
        folder,
        [together, FORGET, alone],
        environment={"VLLM_BATCH_INVARIANT": "1"},
        engine=BATCH_PROBE,
        tensor_parallel_size=4,
        **FLOAT32,
    )
    assert batch[-1:] == solo and [ops >= INVARIANT_OPS for ops in ranks] == [True] * 4
    assert Truth(folder).of_answers(batch).max() < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="sliced_experts"),
        pytest.param({"enable_expert_parallel": True}, id="split_experts"),
        pytest.param({"enable_expert_parallel": True, "tensor_parallel_size": 2}, id="four_ranks"),
    ],
)
def test_data_parallel_ranks_and_an_idle_one(folder, options):
    with serve_our_layers(
        folder, data_parallel_size=2, api_server_count=1, **FLOAT32 | options
    ) as server:

        def answer(prompt):
            (choice,) = complete(server, prompt, max_tokens=12, logprobs=0)
            return {"tokens": prompt + choice.tokens, "logprobs": choice.logprobs}

        answers = [answer(BATCH[1])]  # The other rank has no tokens, and serves its experts.
        with ThreadPoolExecutor(len(BATCH)) as pool:
            answers += pool.map(answer, BATCH)
        log = server.log()
    assert log.count(" paths on ") == 2 * options.get("tensor_parallel_size", 1)
    assert Truth(folder).of_answers(answers).max() < 1e-4
