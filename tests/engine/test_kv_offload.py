"""A prompt that has left the GPU comes back from host memory, into our attention."""

import pytest
import torch

from corex_ops.support import chip_of
from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.dispatch import table
from model_patches.tools.compare.process import run_side
from tests.engine.harness import ENVIRONMENT, MODEST, PLAIN_STATE_OPS, Truth, sequences

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

(PROMPT,), (FORCED,) = sequences(2500), sequences(48, seed=1)
# Two pages to a block. Every token takes every expert, so that no near tie can flip one.
CONFIG = text_config("tiny", full_attention_interval=2, num_experts_per_tok=8)
OPTIONS = {"kv_offloading_size": 48 / 1024, "max_num_batched_tokens": 4096, "dtype": "bfloat16"}
ANSWER = ("settled_answer", {"prompt": PROMPT, "forced": FORCED})


@pytest.fixture(scope="module", params=["auto", "fp8"])
def run(tmp_path_factory, request):
    folder = write_random_checkpoint(
        tmp_path_factory.mktemp("offload"), CONFIG, dtype=torch.bfloat16
    )
    (cold, from_gpu, _, from_host, (taken,)), log = run_side(
        "plugin",
        folder,
        MODEST | OPTIONS | {"enable_trace_replay": True, "kv_cache_dtype": request.param},
        [ANSWER, ANSWER, ("wipe_gpu_cache", {}), ANSWER, ("paths_taken", {})],
        environment=ENVIRONMENT,
        engine="tests.engine.offload_probe:OffloadProbe",
    )
    answers = {"cold": cold, "from the GPU": from_gpu, "from the host": from_host}
    # pytest shows this beside a failure.
    print(log)
    for name, answer in answers.items():
        print(name, {key: value for key, value in answer.items() if key != "tokens"})
    assert log.count("GDN states are written on every step: a KV connector is enabled") == 1
    return answers, {name for _, name, _ in taken}, folder


def distance(first, second):
    return (torch.tensor(first["logprobs"]) - torch.tensor(second["logprobs"])).abs()


def test_a_prompt_comes_back_from_host_memory(run):
    """One test, so that any failure comes with the fixture's output."""
    answers, ops, folder = run
    cold, from_gpu, from_host = answers.values()
    truth = Truth(folder)
    errors = {name: truth.of_answer(answer).mean().item() for name, answer in answers.items()}
    print("mean errors against transformers:", errors)
    print("from the host against from the GPU:", distance(from_host, from_gpu).max())
    print("from the host against cold, median:", distance(from_host, cold).median())

    assert cold["cached"] == 0
    assert from_host["cached"] == from_gpu["cached"] > 2000

    # Both hits run the same kernels on what must be the same bytes.
    assert from_host["logprobs"] == from_gpu["logprobs"]
    # The connector asks for another order of heads and tokens in a page, which only this checks.
    assert errors["from the host"] < 0.1

    assert ops >= PLAIN_STATE_OPS | {table.GDN_PREFILL.name}
    if chip_of(torch.device("cuda")).has_wgmma:
        assert table.ATTENTION_PREFILL.name in ops
