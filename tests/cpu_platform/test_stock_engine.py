"""vLLM's own Qwen3.5 on the CPU platform, against transformers. All tests share one engine run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.engine.cpu_platform.detection import platform_if_needed
from model_patches.tools.compare.process import QUIET_VLLM

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(platform_if_needed() is None, reason="needs vLLM's CUDA wheel and no GPU"),
]

ENVIRONMENT = QUIET_VLLM | {
    "VLLM_USE_COREX": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    write_random_checkpoint(folder / "model", text_config("odd"), vision=True)
    Image.radial_gradient("L").resize((96, 64)).convert("RGB").save(folder / "image.png")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    script, report = Path(__file__).with_name("stock_engine.py"), folder / "report.json"
    command = [sys.executable, script, folder / "model", report]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, timeout=600)
    return json.loads(report.read_text())


@pytest.fixture(scope="module")
def assert_matches_transformers(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")

    @torch.no_grad()
    def check(result, **inputs):
        tokens = torch.tensor(result["tokens"])
        logprobs = model(tokens[None], **inputs).logits[0, :-1].log_softmax(-1)
        expected = logprobs.gather(1, tokens[1:, None])[-len(result["logprobs"]) :, 0]
        torch.testing.assert_close(torch.tensor(result["logprobs"]), expected, atol=1e-4, rtol=0)
        assert logprobs.argmax(-1)[-len(result["new"]) :].tolist() == result["new"]

    return check


def test_chunked_and_mixed_prompts(results, assert_matches_transformers):
    assert results["platform"] == "CorexCpuPlatform"
    for result in results["mixed"]:
        assert len(result["logprobs"]) == len(result["tokens"]) - 1
        assert_matches_transformers(result)


def test_weights_keep_their_plain_shapes(results):
    shapes = results["shapes"]
    assert shapes["linear_attn.conv1d.weight"] == [474, 1, 4]
    assert shapes["linear_attn.out_proj.weight"] == [250, 342]
    assert shapes["mlp.experts.routed_experts.w13_weight"] == [7, 148, 250]
    assert shapes["mlp.experts.routed_experts.w2_weight"] == [7, 250, 74]


def test_a_cached_prefix_with_a_new_ending(results, assert_matches_transformers):
    assert results["new_ending"]["cached"] > 0
    assert_matches_transformers(results["new_ending"])


def test_an_image(folder, results, assert_matches_transformers):
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    inputs = processor.image_processor(Image.open(folder / "image.png"), return_tensors="pt")
    is_image = torch.tensor([results["image"]["tokens"]]) == processor.image_token_id
    assert is_image.sum() == 6
    assert_matches_transformers(results["image"], mm_token_type_ids=is_image.int(), **inputs)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(results):
    assert results["seeded"]["new"] == results["seeded_alone"]["new"]
    assert results["seeded"]["new"] != results["other_seed"]["new"]


def test_sampling_options(results):
    assert results["top_k"]["new"] == results["mixed"][1]["new"]
    assert results["biased"]["new"] == [42] * 8
    assert set(results["allowed"]["new"]) <= {3, 4}
    assert results["min_tokens"]["new"].index(42) == 3
    assert 17 <= results["penalised"]["new"].count(3) <= 23
    assert results["choice"]["text"] in ("yes", "no")
