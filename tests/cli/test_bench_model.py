"""bench model, as a user calls it."""

import json
import os
import re
from itertools import count
from pathlib import Path

import pytest
import torch
import transformers

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.tools.cli import bench_report
from model_patches.tools.cli.main import main
from model_patches.tools.compare import process, workloads
from model_patches.tools.compare.bench_runner import run_calls
from model_patches.tools.compare.engine import Engine
from tests.engine.harness import ENVIRONMENT, MODEST, ON_GPU

ENGINE_ARGS = ["--engine-args", json.dumps(MODEST)]
ONE_USER = "decode, batch 1, sampled"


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
    states = 4 * gdn.num_v_heads * gdn.head_v_dim * gdn.head_k_dim + 4 * 3 * gdn.conv_dim
    cached = 4 * keys * config.num_key_value_heads * config.head_dim
    return 2 * weights + sum(states if "linear" in t else cached for t in config.layer_types)


@pytest.mark.engine
def test_bench_model(capsys):
    cases = ["--batches=1,3", "--prompts=64", "--contexts=100", "--steps=16"]
    cases.append("--rows=decode=1,sampled")
    assert main(["bench", "model", "tiny", *cases, *ENGINE_ARGS, "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["against"] == ("stock" if ON_GPU else "transformers")
    one, three, long, prefill, sampled = report["cases"]
    assert (one["case"], prefill["case"]) == ("decode, batch 1", "prefill 64")
    assert prefill["speedup"] == prefill["baseline_ms"] / prefill["plugin_ms"] > 0
    assert one["distinct_experts"] == 2 < three["distinct_experts"] <= 6
    assert "plugin: prefill 64: " in printed.err
    assert sampled["plugin_ms"] > 0 and ("skipped" in sampled["baseline"]) != ON_GPU

    def floor_bytes(case):
        return case["floor_ms"] / 1e3 * report["bytes_per_second"]

    assert long["case"] == "decode, batch 1, after 100" and prefill["floor_ms"] is None
    assert floor_bytes(one) == pytest.approx(bytes_of_a_step(keys=16 + 40), rel=0.01)
    assert floor_bytes(long) == pytest.approx(bytes_of_a_step(keys=100 + 40), rel=0.01)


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
def test_the_rows_that_people_run_and_one_that_cannot(tmp_path, capsys):
    rows = [
        "decode=1,sampled,structured",
        "prefill=9000",
        "turn=600",
        "traffic=1,sampled",
    ]
    options = json.dumps(MODEST | {"max_model_len": 8192})
    command = ["bench", "model", "tiny", "--only=plugin", f"--lock={tmp_path / 'lock'}"]
    command += [f"--report={tmp_path / 'report.json'}", f"--engine-args={options}"]
    assert main([*command, "--against=stock", "--rows", *rows]) == 1
    assert "plugin did not time prefill 9000" in capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    structured, too_long, turn, traffic = (case["plugin"] for case in report["cases"])
    assert structured["tokens_a_step"] == 1 and "8192" in too_long["error"]
    assert 0 < turn["first_token_ms"] < turn["ms"] and traffic["tokens_a_second"] > 0
    assert 0 < turn["recomputed_tokens"] < 2000 and traffic["p99_gap_ms"] > traffic["ms"] / 2
    assert report["commands"][0].startswith("corex-ops bench model tiny --only=plugin")

    assert main([*command, "--against=transformers", "--rows", *rows]) == 2
    assert "is a report of another against: stock" in capsys.readouterr().err


class Drafting(Engine):
    """Gives three tokens a step, and nothing in every other call, as a queue of steps may."""

    def __init__(self, *_):
        super().__init__(1000)
        self.left, self.calls, self.names = {}, 0, map(str, count())

    def score(self, sequences, new):
        raise NotImplementedError

    def submit(self, prompt, new, **style):
        if len(prompt) == 13:
            os._exit(9)
        name = next(self.names)
        self.left[name], self.hits[name] = new, len(prompt) - 2050
        return name

    def advance(self):
        self.calls += 1
        if self.calls % 2:
            return []
        self.left = {name: left - 3 for name, left in self.left.items() if left > 0}
        return [(name, [7, 7, 7], left <= 0) for name, left in self.left.items()]

    def cancel(self):
        self.left = {}


def test_a_step_is_timed_whatever_it_gives(monkeypatch):
    engine = Drafting()
    monkeypatch.setattr(workloads, "perf_counter", lambda: engine.calls / 1e3)
    figures = workloads.decode(engine, batch=4, context=16, steps=48)
    assert figures == {"ms": pytest.approx(2), "tokens_a_step": 3, "distinct_tokens": 1}


def test_the_hosts_time_is_what_it_does_not_wait(monkeypatch):
    engine = Drafting()
    monkeypatch.setattr(workloads, "perf_counter", lambda: engine.calls / 1e3)
    monkeypatch.setattr(Drafting, "waited", property(lambda e: 0.75 * e.calls / 1e3), raising=False)
    assert workloads.decode(engine, 4, 16, 48)["host_ms"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("size", "ranks"), [("27B-FP8", 4), ("122B-A10B-FP8", 2), ("397B-A17B-FP8", 8)]
)
def test_one_ranks_share_has_its_shapes_and_says_so(monkeypatch, capsys, size, ranks):
    configs = []

    def time_nothing(calls, results, folder, job, **how):
        configs.append(json.loads(Path(folder, "config.json").read_text()))
        results |= {"decode, batch 1": {"ms": 2.0, "host_ms": 0.5}}
        return ""

    monkeypatch.setattr("model_patches.tools.cli.bench_model.run_calls", time_nothing)
    command = ["bench", "model", size, "--against=stock", "--rows=decode=1"]
    assert main([*command, f"--share-of={ranks}"]) == 0
    out = capsys.readouterr().out
    assert f"one rank of {ranks} without collectives" in out and "0.50 / 0.50" in out
    whole, (ours, theirs) = text_config(size), configs
    assert ours == theirs and ours["hidden_size"] == whole["hidden_size"]
    width = "moe_intermediate_size" if "num_experts" in whole else "intermediate_size"
    for name in width, "vocab_size", "num_attention_heads", "linear_num_value_heads":
        assert ours[name] * ranks == whole[name]
    assert ours["num_key_value_heads"] == 1


def test_turns_and_gaps(monkeypatch):
    engine = Drafting()
    monkeypatch.setattr(workloads, "perf_counter", lambda: engine.calls / 1e3)
    expected = {"ms": 2 * 134, "first_token_ms": 2, "recomputed_tokens": 50}
    assert workloads.turn(engine, 100, clients=3) == pytest.approx(expected)
    figures = workloads.traffic(engine, 4)
    assert figures["p99_gap_ms"] == pytest.approx(2)
    assert figures["tokens_a_second"] == pytest.approx(4 * 3 / 2e-3, rel=0.01)


def test_a_row_that_kills_its_engine_loses_only_itself(tmp_path):
    calls, results = {f"prefill {n}": ("prefill", {"tokens": n}) for n in (12, 13, 14)}, {}
    job = {"side": "plugin", "engine": "tests.cli.test_bench_model:Drafting"}
    run_calls(calls, results, "", job | {"lock": None, "options": {}}, environment=ENVIRONMENT)
    assert results["prefill 12"]["ms"] > 0 and results["prefill 14"]["ms"] > 0
    assert results["prefill 13"] == {"error": "plugin failed with exit status 9"}


def a_run(side, drafts, result, **args):
    name = ONE_USER + (", 3 drafts" if drafts else "")
    return {"side": side, "drafts": drafts, "args": args, "rows": {name: result}}


def test_runs_merge_and_each_side_is_at_its_best(tmp_path):
    head = {"model": "mine", "layers": None, "against": "stock", "device": "a card"}
    head |= {"versions": {}, "random_weights": True, "commands": ["corex-ops bench model mine"]}

    def add(*runs):
        return bench_report.add_to_file(tmp_path / "report.json", head, list(runs))

    report = add(a_run("plugin", 0, {"ms": 2.0}), a_run("plugin", 3, {"ms": 3, "tokens_a_step": 3}))
    assert report["headline"] is None and "not run" in bench_report.text(report)
    report = add(a_run("baseline", 0, {"ms": 5.0}), a_run("baseline", 3, {"error": "no memory"}))
    assert report["headline"]["speedup"] == 2.5  # Our drafts count only beside stock's.
    assert "no memory" in bench_report.text(report)
    add(a_run("baseline", 0, {"ms": 4.0}, replay=True), a_run("baseline", 0, {"ms": 6.0}, other=1))
    report = add(a_run("baseline", 3, {"ms": 4.5, "tokens_a_step": 3}))
    assert report["cases"][0]["baseline"] == {"ms": 4.0, "args": {"replay": True}}
    assert report["headline"]["speedup"] == 1.5 and "no memory" not in json.dumps(report)


def test_each_count_of_drafts_has_its_break_even(monkeypatch, tmp_path, capsys):
    drafters = []

    def time_by_drafts(calls, results, folder, job, **how):
        section = job["options"].get("speculative_config", {})
        if "model" in section:
            drafters.append(json.loads(Path(section["model"], "config.json").read_text()))
        ms = 2 + section.get("num_speculative_tokens", 0) * (0.2 if "model" in section else 0.5)
        results |= {name: {"ms": ms} for name in calls if name.startswith(("decode", "prefill"))}
        return ""

    monkeypatch.setattr("model_patches.tools.cli.bench_model.run_calls", time_by_drafts)
    command = ["bench", "model", "tiny", "--against=stock", "--only=plugin"]
    command += ["--rows", "decode=1", "prefill=8", f"--report={tmp_path / 'report.json'}"]
    assert main([*command, "--drafts", "0", "3", "7"]) == 0
    assert main([*command, "--drafts=7", "--drafter=dflash"]) == 0
    assert re.search(r"decode, batch 1, 7 dflash drafts .* 1\.70", capsys.readouterr().out)
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert {c["case"]: c["break_even"]["plugin"] for c in cases if c["break_even"]["plugin"]} == {
        "decode, batch 1, 3 drafts": 1.75,
        "decode, batch 1, 7 drafts": 2.75,
        "decode, batch 1, 7 dflash drafts": pytest.approx(1.7),
    }
    assert [config["architectures"] for config in drafters] == [["DFlashDraftModel"]]


def test_each_engine_gets_its_own_options(monkeypatch, capsys):
    jobs = []

    def refuse(calls, results, folder, job, **how):
        jobs.append(job["options"])
        raise process.EngineError("no start")

    monkeypatch.setattr("model_patches.tools.cli.bench_model.run_calls", refuse)
    variant = {"use_replayssm": True, "speculative_config": {"draft_lm_head_quantization": "fp8"}}
    command = ["bench", "model", "tiny", "--against=stock", "--only=baseline", "--drafts", "0", "3"]
    assert main([*command, "--baseline-args={}", f"--baseline-args={json.dumps(variant)}"]) == 1
    assert capsys.readouterr().out.count("baseline did not time decode, batch 4") == 2
    assert [job.get("use_replayssm") for job in jobs] == [None, True, None, True]
    plain, _, drafts, with_head = (job.get("speculative_config") for job in jobs)
    assert plain is None and drafts["synthetic_acceptance_length"] == 3
    assert with_head == drafts | variant["speculative_config"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["36B"], "nor one of 35B-A3B"),
        (["tiny", "--layers=2"], "needs an attention layer"),
        (["tiny", "--batches=", "--prompts="], "nothing to time"),
        (["tiny", "--drafts=3", "--rows=decode=1,structured"], "nothing to time"),
        (["tiny", "--share-of=3"], "does not divide this model"),
        (["tiny", "--acceptance=0"], "at least 1"),
        (["tiny", "--drafts=15", "--acceptance=9"], "at most 8"),
        (["tiny", "--drafter=dflash"], "needs a count of drafts"),
    ],
)
def test_bad_input_names_its_cause(capsys, command, message):
    assert main(["bench", "model", *command]) == 2
    assert message in capsys.readouterr().err
