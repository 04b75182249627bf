"""verify, bench model and demo, as a user calls them."""

import json
import re

import pytest
import torch
import transformers

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.tools.cli.main import main
from model_patches.tools.cli.verify import errors_by_phase, serving_faults
from tests.engine.harness import MODEST, ON_GPU

ENGINE_ARGS = ["--engine-args", json.dumps(MODEST)]


@pytest.mark.engine
def test_verify_passes_and_then_fails_past_its_tolerance(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    folder = write_random_checkpoint(tmp_path, text_config("odd"))
    command = ["verify", str(folder), "--against=transformers", "--tokens=32", *ENGINE_ARGS]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["dtype"], report["metric"], report["tolerance"]) == ("float32", "max", 1e-4)
    assert list(report["phases"]) == [
        *("prefill", "decode, batch 1", "decode, batch 4", "prefix-cache hit", "sampled")
    ]
    assert "corex.fused_moe" in report["ops"]

    assert main([*command, "--batches=1", "--tolerance=1e-12"]) == 1
    out = capsys.readouterr().out
    assert "FAIL" in out and "corex.gdn_decode" in out


def test_verify_counts_nan_as_an_error():
    scores = [[[0.0] * 60 + [float("nan")] + [0.0] * 18]]
    assert errors_by_phase(scores, [[[0.0] * 79]])["decode, batch 1"]["max"] == float("inf")


def test_verify_holds_a_hit_and_samples_against_the_ends_of_the_truth():
    truth = [[[0.0] * 79], [[5.0] * 600 + [0.0] * 32]]
    phases = errors_by_phase([[[0.0] * 79], [[0.0] * 31 + [-2.0]]], truth, ["hit"])
    assert phases["hit"] == {"tokens": 32, "mean": 2 / 32, "max": 2}
    served = {"prefix-cache hit": {"cached": 0}, "sampled": {"ranks": [[3, 90], [1], [1]]}}
    assert len(serving_faults(served)) == 2


def bytes_of_a_step(keys):
    """For one token of `tiny` in bf16, from transformers' model."""
    config = transformers.Qwen3_5MoeTextConfig(**text_config("tiny"))
    with torch.device("meta"):
        model = transformers.Qwen3_5MoeTextModel(config)  # Its embedding stands for the LM head.
    share = config.num_experts_per_tok / config.num_experts
    weights = sum(
        p.numel() * (share if ".experts." in n else 1) for n, p in model.named_parameters()
    )
    gdn = model.layers[0].linear_attn
    states = 4 * gdn.num_v_heads * gdn.head_v_dim * gdn.head_k_dim + 2 * 3 * gdn.conv_dim
    cached = 2 * keys * config.num_key_value_heads * config.head_dim
    return 2 * weights + 2 * sum(states if "linear" in t else cached for t in config.layer_types)


@pytest.mark.engine
def test_bench_model(capsys):
    cases = ["--batches=1,3", "--prompts=64", "--contexts=100", "--steps=16"]
    assert main(["bench", "model", "tiny", *cases, *ENGINE_ARGS, "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["against"] == ("stock" if ON_GPU else "transformers")
    one, three, long, prefill = report["cases"]
    assert (one["case"], prefill["case"]) == ("decode, batch 1", "prefill 64")
    assert prefill["speedup"] == prefill["baseline_ms"] / prefill["plugin_ms"] > 0
    assert one["distinct_experts"] == 2 < three["distinct_experts"] <= 6
    assert "plugin: timed prefill 64 (4 of 4)" in printed.err

    def floor_bytes(case):
        return case["floor_ms"] / 1e3 * report["bytes_per_second"]

    assert long["case"] == "decode, batch 1, after 100" and prefill["floor_ms"] is None
    assert floor_bytes(one) == pytest.approx(bytes_of_a_step(keys=16 + 8), rel=0.01)
    assert floor_bytes(long) == pytest.approx(bytes_of_a_step(keys=100 + 8), rel=0.01)


@pytest.mark.engine
def test_bench_model_on_an_image_text_checkpoint(tmp_path, capsys):
    """Published checkpoints have this form."""
    folder = write_random_checkpoint(tmp_path, text_config("tiny"), vision=True)
    cases = ["--batches=", "--prompts=64"]
    assert main(["bench", "model", str(folder), *cases, *ENGINE_ARGS, "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    (prefill,) = report["cases"]
    assert report["init_engine_seconds"]["plugin"] > 0
    assert report["weights_gib"]["plugin"] is not None
    assert prefill["speedup"] > 0 and "corex.fused_moe" in printed.err


@pytest.mark.engine
def test_demo(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "random weights" in out and "corex.fused_moe" in out and "assistant:" in out
    assert re.search(r"Speed: [1-9]\d* tokens a second", out)
    mean = float(re.search(r"differ by (\S+) on average", out)[1])
    assert mean < (0.1 if ON_GPU else 1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["verify", "./nowhere"], "./nowhere is no folder with a config.json"),
        (["bench", "model", "36B"], "nor one of 35B-A3B"),
        (["bench", "model", "tiny", "--layers=2"], "needs an attention layer"),
        (["bench", "model", "tiny", "--batches=", "--prompts="], "nothing to time"),
        (["verify", "OTHER"], "is of type llama"),
        (["verify", "OTHER", "--layers=4"], "cannot cut a checkpoint"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, capsys, command, message):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert main([str(tmp_path) if word == "OTHER" else word for word in command]) == 2
    assert message in capsys.readouterr().err
