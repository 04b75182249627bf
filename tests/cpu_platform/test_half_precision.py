"""A bf16 server on the CPU platform with no compiler, on our layers and on vLLM's own."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.engine.cpu_platform.detection import platform_if_needed
from model_patches.tools.compare.server import serve
from tests.engine.client import complete
from tests.engine.harness import ENVIRONMENT, Truth, sequences

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(platform_if_needed() is None, reason="needs vLLM's CUDA wheel and no GPU"),
]

(PROMPT,) = sequences(700)
# Every token takes every expert, so that no near tie can flip one.
CONFIG = text_config("tiny", num_experts_per_tok=8)


@pytest.fixture(scope="module", params=["ours", "stock"])
def served(request, tmp_path_factory):
    folder = write_random_checkpoint(tmp_path_factory.mktemp("m"), CONFIG, dtype=torch.bfloat16)
    compiled = tmp_path_factory.mktemp("inductor")
    variables = {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(compiled)}
    stock = {"VLLM_USE_COREX": "0"} if request.param == "stock" else {}
    with serve(folder, ["--max-model-len=2048"], ENVIRONMENT | variables | stock) as server:
        yield server, Truth(folder), request.param
    assert [file for file in compiled.rglob("*") if file.is_file()] == []


def test_a_cache_hit_keeps_the_tokens(served):
    server, truth, _ = served
    first, second = (complete(server, PROMPT, max_tokens=12, logprobs=1)[0] for _ in range(2))
    assert server.metrics()["prefix_cache_hits_total"] > 0
    assert second.tokens == first.tokens
    assert truth.errors(PROMPT + second.tokens, second.logprobs).mean() < 0.1


@pytest.mark.parametrize("options", [{"top_k": 20}, {"top_p": 0.5}, {"min_p": 0.2}])
def test_sampling_needs_no_kernel_of_vllms_and_no_compiler(served, options):
    request = {"temperature": 1.0, "max_tokens": 40, "seed": 0, "logprobs": 20} | options
    (choice,) = complete(served[0], PROMPT[:9], **request)
    for logprob, top in zip(choice.logprobs, choice.alternatives, strict=True):
        better = torch.tensor([value for value in top.values() if value > logprob]).exp()
        assert len(better) < options.get("top_k", 21) and better.sum() <= options.get("top_p", 1)
        assert torch.tensor(logprob - max(top.values())).exp() >= options.get("min_p", 0)


def test_metrics_say_whose_layers_run(served):
    server, _, side = served
    found = {name: value for name, value in server.metrics().items() if name.startswith("corex")}
    counters = ("fallbacks", "untuned_steps", "replayed_steps") if side == "ours" else ()
    assert found == {"corex_accelerated": side == "ours"} | {
        f"corex_{n}_total": 0 for n in counters
    }
