"""Two servers with a rank each, beside one rank: on one GPU over NCCL, or on the CPU over gloo."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.checkpoints.sizes import block_fp8
from tests import language
from tests.engine.client import complete, paths_of_ranks, serve_on_two_nodes, serve_our_layers
from tests.engine.harness import ON_GPU, Truth, float32_config, sequences
from tests.training import DENSE, write_trained

pytestmark = pytest.mark.engine

KINDS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pipeline": {"pipeline_parallel_size": 2},
    "data": {"data_parallel_size": 2, "enable_expert_parallel": True},
}
SAMPLED = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "seed": 3}
SIZES = {"full_attention_interval": 2}  # Each stage has attention.
OPTIONS = {"max_num_seqs": 4, "max_num_batched_tokens": 200}
ENVIRONMENT = {}
if ON_GPU:  # vLLM's experts would be downloaded, and its sampler compiled.
    OPTIONS["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [64]}
    ENVIRONMENT = {"VLLM_USE_COREX_FUSED_PAGED_PREFILL": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def answers_of(server, prompts, new):
    """Alone, greedy and sampled, so that steps repeat; then as one batch."""

    def answer(prompt, options):
        (choice,) = complete(server, prompt, max_tokens=new, logprobs=0, **options)
        return {"tokens": prompt + choice.tokens, "logprobs": choice.logprobs}

    answers = [answer(prompts[0], {}), answer(prompts[1], SAMPLED)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        return answers + list(pool.map(answer, prompts, [{}, SAMPLED] * len(prompts)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For a name: the folder, its prompts and options, and the answers of one rank."""

    @cache
    def model(name):
        folder, prompts = tmp_path_factory.mktemp(name), sequences(9, 138, 258, 21)
        options = OPTIONS | {"dtype": "float32"}
        if name == "drafts":
            sizes = SIZES | {"num_hidden_layers": 4, "linear_num_key_heads": 2}
            folder = write_trained(folder, DENSE | sizes)
            prompts = [language.text(len(prompt), len(prompt)) for prompt in prompts]
            options = OPTIONS | {"speculative_config": {"method": "mtp"}}
            options["speculative_config"]["num_speculative_tokens"] = 3
        elif name == "float32":
            write_random_checkpoint(folder, float32_config(**SIZES))
            options |= {"moe_backend": "triton"} if ON_GPU else {}
        else:
            sizes = SIZES | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
            config = text_config("tiny", **sizes)
            config["quantization_config"] = block_fp8(config)
            write_random_checkpoint(folder, config, dtype=torch.bfloat16)
            options = OPTIONS
            prompts += sequences(*range(10, 30), seed=1)  # An answer's error depends on its text.
        new = 60 if name == "drafts" else 20
        with serve_our_layers(folder, ENVIRONMENT, **options) as server:
            return folder, (prompts, new), options, answers_of(server, prompts, new)

    return model


def assert_offers_change_no_token(server, prompts, new):
    """Log-probabilities need whole logits. The prompt is too short for a cache hit."""
    for options in {}, SAMPLED:
        (gathered,) = complete(server, prompts[0], max_tokens=new, logprobs=0, **options)
        (offered,) = complete(server, prompts[0], max_tokens=new, **options)
        assert offered.tokens == gathered.tokens
    assert all("corex.sample_offers" in paths for paths in paths_of_ranks(server))


def on_two_ranks(model, kind):
    folder, asked, options, _ = model
    with serve_on_two_nodes(folder, ENVIRONMENT, **options | KINDS[kind]) as server:
        answers, ranks = answers_of(server, *asked), paths_of_ranks(server)
        metrics = server.metrics()
        if ON_GPU and kind in ("tensor", "expert"):
            assert_offers_change_no_token(server, *asked)
    assert len(ranks) == 2
    if ON_GPU:
        assert any("corex.sample" in paths for paths in ranks)
        assert kind == "data" or all("PyNCCL" in paths for paths in ranks)
        assert ["played" in paths for paths in ranks] == [kind in ("tensor", "expert")] * 2
    return answers, ranks, metrics


def assert_as_accurate(model, answers):
    """In half precision a near tie may fall the other way, so the texts are not compared."""
    truth = Truth(model[0])
    assert truth.of_answers(answers).mean() <= 1.25 * truth.of_answers(model[3]).mean()


# Without a GPU `test_parallel.py` has every kind, on one node.
@pytest.mark.parametrize("kind", KINDS if ON_GPU else ["tensor"])
def test_float32_gives_the_answers_of_one_rank(models, kind):
    model = models("float32")
    answers, _, _ = on_two_ranks(model, kind)
    assert [answer["tokens"] for answer in answers] == [answer["tokens"] for answer in model[3]]
    assert Truth(model[0]).of_answers(answers).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_fp8_weights(models, kind):
    answers, ranks, _ = on_two_ranks(models("fp8"), kind)
    assert all(any("[fp8" in path for path in paths) for paths in ranks)
    assert_as_accurate(models("fp8"), answers)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_drafts(models, kind):
    answers, ranks, metrics = on_two_ranks(models("drafts"), kind)
    assert sum("corex.best_rows" in paths for paths in ranks) == (2 if kind == "tensor" else 1)
    counts = (metrics[f"spec_decode_num_{name}_tokens_total"] for name in ("accepted", "draft"))
    assert 0.2 < next(counts) / next(counts) < 1
    assert_as_accurate(models("drafts"), answers)
