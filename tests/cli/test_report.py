"""report, as the owner of another card calls it."""

import json
import re
from pathlib import Path

import pytest

from model_patches.tools.cli import report
from model_patches.tools.cli.main import main
from model_patches.tools.errors import CommandError
from tests.engine.harness import MODEST


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_COREX_ANY_GPU", "")  # so that it is put back


@pytest.mark.engine
def test_it_holds_the_machine_its_accuracy_and_its_speed():
    assert main(["report", "tiny", f"--engine-args={json.dumps(MODEST)}"]) == 0
    text = Path("corex-ops-report.md").read_text()
    assert re.findall("^## (.*)", text, re.MULTILINE) == ["Set-up", "Accuracy", "Speed"]
    assert "By default: accelerated" in text and "PASS: " in text and "corex.fused_moe" in text
    assert re.search(r"decode, batch 16 +[\d.]+ ms +[\d.]+ ms +[\d.]+×", text)


@pytest.mark.parametrize("kind", [CommandError, RuntimeError])
def test_a_failure_costs_only_its_section_and_no_file_is_overwritten(monkeypatch, capsys, kind):
    def fail(_):
        raise kind(f"no memory for {Path.home()}/model")

    monkeypatch.setattr("model_patches.tools.cli.verify.run", fail)
    monkeypatch.setattr("model_patches.tools.cli.bench_model.run", lambda _: print("timed") or 0)
    assert main(["report", "./nowhere"]) == 2 and not list(Path().iterdir())
    assert main(["report"]) == 2
    text = Path("corex-ops-report.md").read_text()
    assert re.findall("^## (.*)", text, re.MULTILINE)[1:] == ["Accuracy (failed)", "Speed"] * 2
    assert text.count("no memory for ~/model") == text.count("timed") == 2
    assert main(["report"]) == 2 and Path("corex-ops-report.md").read_text() == text
    assert "cannot write corex-ops-report.md: File exists" in capsys.readouterr().err


def test_a_commands_output_stays_text():
    assert report.section("T", "a\n````\n# b").endswith("\n`````\na\n````\n# b\n`````\n")


@pytest.mark.parametrize(
    ("size", "gibibytes", "layers"),
    [
        ("35B-A3B-FP8", 12, 4),
        ("35B-A3B-FP8", 24, 12),
        ("35B-A3B-FP8", 80, 40),
        ("27B-Int4", 24, 32),
    ],
)
def test_as_many_layers_as_take_half_of_the_card(size, gibibytes, layers):
    assert report.layers_that_fit(size, gibibytes << 30) == layers
