"""verify and demo, as a user calls them."""

import json
import re

import pytest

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
    assert "FAIL" in out and "corex.gdn_prefill" in out


def test_verify_counts_nan_as_an_error():
    scores = [[[0.0] * 60 + [float("nan")] + [0.0] * 18]]
    assert errors_by_phase(scores, [[[0.0] * 79]])["decode, batch 1"]["max"] == float("inf")


def test_verify_holds_a_hit_and_samples_against_the_ends_of_the_truth():
    truth = [[[0.0] * 79], [[5.0] * 600 + [0.0] * 32]]
    phases = errors_by_phase([[[0.0] * 79], [[0.0] * 31 + [-2.0]]], truth, ["hit"])
    assert phases["hit"] == {"tokens": 32, "mean": 2 / 32, "max": 2}
    served = {"prefix-cache hit": {"cached": 0}, "sampled": {"ranks": [[3, 90], [1], [1]]}}
    assert len(serving_faults(served)) == 2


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
        (["verify", "OTHER"], "is of type llama"),
        (["verify", "OTHER", "--layers=4"], "cannot cut a checkpoint"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, capsys, command, message):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert main([str(tmp_path) if word == "OTHER" else word for word in command]) == 2
    assert message in capsys.readouterr().err
