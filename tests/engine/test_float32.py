"""Through the real engine in float32, log-probabilities are within 1e-4 of transformers'."""

import json
import re

import pytest

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.tools.compare.process import plugin_report
from model_patches.tools.compare.server import serve
from tests.engine.harness import (
    ENVIRONMENT,
    EVERY_FLAG_OFF,
    FUSED_OPS,
    IMAGE_PROMPT,
    MODEST,
    ON_GPU,
    PLAIN_STATE_OPS,
    Truth,
    run_engine,
    sequences,
    write_image,
)

pytestmark = pytest.mark.engine
on_cpu = pytest.mark.skipif(ON_GPU, reason="needs the CPU platform")

# Under a budget of 200 tokens a step, the long prompts are cut and mix with the others' decoding.
MIXED, NEW = sequences(9, 13, 138, 458, 40, 21), 8
CALLS = [
    ("score", {"sequences": MIXED, "new": NEW}),
    ("score", {"sequences": MIXED[:1], "new": NEW}),
]
FLOAT32 = {"dtype": "float32", "max_num_batched_tokens": 200}
ODD_OPS = PLAIN_STATE_OPS if ON_GPU else FUSED_OPS  # A GPU keeps rings only for heads of 128.


def assert_scores_match(folder, results, limit=1e-4):
    truth = Truth(folder)
    for (_, call), scores in zip(CALLS, results, strict=False):
        assert truth.of_scores(call["sequences"], scores).max() < limit


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("odd"), text_config("odd"))


def test_with_the_flags_on(odd):
    (long,) = sequences(700, seed=1)
    again = [("answer", {"prompt": prompt, "new": 4}) for prompt in (long, [*long[:690], 1, 2, 3])]
    results, (ops,), log = run_engine(odd, [*CALLS, *again, ("describe", {})], **FLOAT32)
    assert ops >= ODD_OPS | {"corex.gdn_prefill", "corex.add_rms_norm"}
    assert_scores_match(odd, results)
    assert results[3]["cached"] > 0
    assert Truth(odd).of_answer(results[3]).max() < 1e-4
    assert results[4]["largest_other_tensor"] < 250 * 7, "a weight is held twice"
    assert log.count(" paths on ") == 1
    assert "Unknown vLLM environment variable" not in log
    rows = [row.split() for row in plugin_report(log).splitlines()]
    assert ["MoE", "block", "1-4", "corex.fused_moe"] in rows


def test_with_every_flag_off(odd):
    results, (ops,), log = run_engine(odd, CALLS, environment=EVERY_FLAG_OFF, **FLOAT32)
    assert not ops
    assert "VLLM_USE_COREX_LINEAR is off" in plugin_report(log)
    assert_scores_match(odd, results)


def test_an_image_with_yarn_eagerly_in_the_other_conv_layout(tmp_path):
    config = text_config("odd")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    config["rope_parameters"] |= yarn
    folder = write_random_checkpoint(tmp_path / "model", config, vision=True, fused_experts=True)
    image = write_image(tmp_path / "image.png")
    results, (ops,), _ = run_engine(
        folder,
        [*CALLS, ("answer", {"prompt": IMAGE_PROMPT, "new": NEW, "image": image})],
        environment={"VLLM_SSM_CONV_STATE_LAYOUT": "DS", "NVIDIA_TF32_OVERRIDE": "0"},
        enforce_eager=True,
        limit_mm_per_prompt={"video": 0},
        **FLOAT32 | {"max_num_batched_tokens": 300},
    )
    assert ops >= ODD_OPS
    assert_scores_match(folder, results)
    assert Truth(folder).of_answer(results[-1], image).max() < 1e-4


@on_cpu
def test_a_bf16_gdn_state_rounds_as_stock_does(odd):
    options = FLOAT32 | {"mamba_ssm_cache_dtype": "bfloat16", "cpu_offload_gb": 1}
    ours, (ops,), _ = run_engine(odd, CALLS, **options)
    stock, (stock_ops,), _ = run_engine(odd, CALLS, side="stock", **options)
    assert ops >= PLAIN_STATE_OPS and not stock_ops
    errors, stock_errors = (Truth(odd).of_scores(MIXED, side[0]).mean() for side in (ours, stock))
    assert 1e-5 < errors <= 1.25 * stock_errors


def test_loaded_in_the_parent_only(odd):
    """`vllm serve` spawns the process that builds the model, and that one must load the plugin."""
    options = MODEST | FLOAT32 | {"distributed_executor_backend": "mp"}
    arguments = [
        f"--{name}={json.dumps(value) if isinstance(value, dict) else value}".replace(
            "_", "-", name.count("_")
        )
        for name, value in options.items()
    ]
    environment = ENVIRONMENT | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with serve(odd, arguments, environment) as server:
        request = {"prompt": MIXED, "max_tokens": NEW, "logprobs": 0, "return_token_ids": True}
        reply = server.post("/v1/completions", request | {"temperature": 0, "ignore_eos": True})
        (heading,) = (line for line in server.log().splitlines() if " paths on " in line)
    assert "Worker" in heading
    truth = Truth(odd)
    for prompt, choice in zip(MIXED, reply["choices"], strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        assert len(logprobs) == NEW
        assert truth.errors(prompt + choice["token_ids"], logprobs).max() < 1e-4


@on_cpu
def test_another_torch_build(odd, broken_library):
    environment = {"COREX_LIBRARY": str(broken_library), "VLLM_COREX_STRICT": "0"}
    results, (ops,), log = run_engine(odd, CALLS, environment=environment, **FLOAT32)
    assert not ops
    warnings = [
        line for line in log.splitlines() if re.search("(WARNING.*|Warning: )corex.ops", line)
    ]
    assert len(warnings) == 1 and "undefined symbol" in warnings[0]
    assert_scores_match(odd, results)
