import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from model_patches.tools.cli import bench_chart
from model_patches.tools.cli.main import main

DOCS = Path(__file__).parents[2] / "docs"
REPORT = {
    "model": "mine",
    "layers": 8,
    "random_weights": True,
    "device": "a card",
    "against": "stock",
    "cases": [
        {"case": "decode, batch 1", "plugin_ms": 2.0, "baseline_ms": 5.0, "floor_ms": 1.25},
        {"case": "prefill 64", "plugin_ms": 30.0, "baseline_ms": 24.0},
    ],
}


def texts(svg):
    return [node.text for node in ElementTree.parse(svg).iter() if node.tag.endswith("}text")]


def chart(folder, report, output="chart.svg"):
    (folder / "report.json").write_text(report if isinstance(report, str) else json.dumps(report))
    return main(["bench", "chart", str(folder / "report.json"), f"--output={folder / output}"])


def test_it_shows_every_time_and_a_loss_too(tmp_path):
    assert chart(tmp_path, REPORT) == 0
    shown = set(texts(tmp_path / "chart.svg"))
    assert {"5.00 ms", "2.00 ms, 2.50×", "1.25 ms", "24.00 ms", "30.00 ms, 0.80×"} <= shown
    assert {"mine, 8 layers, random weights", "a card", "memory floor", "prefill 64"} <= shown
    assert chart(tmp_path, REPORT, "chart.PNG") == 0
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_readmes_chart_is_that_of_the_published_reports(tmp_path):
    reports = [str(DOCS / "results" / name) for name in ("bf16.json", "fp8.json")]
    assert main(["bench", "chart", *reports, f"--output={tmp_path / 'speed.svg'}"]) == 0
    assert texts(tmp_path / "speed.svg") == texts(DOCS / "results" / "speed.svg")


@pytest.mark.parametrize(
    ("report", "output", "message"),
    [
        ("decode, batch 1  2.0", "chart.svg", "report.json is no report of bench model --json"),
        ([1], "chart.svg", "is no report"),
        ({"results": []}, "chart.svg", "it lacks 'layers'"),
        (REPORT | {"cases": []}, "chart.svg", "it has no cases"),
        (REPORT | {"cases": [REPORT["cases"][0] | {"plugin_ms": 0}]}, "chart.svg", "not positive"),
        (REPORT, "chart.txt", "expected .svg, .png, .pdf"),
        (REPORT, "nowhere/chart.svg", "cannot write"),
    ],
)
def test_bad_input_names_its_cause_and_keeps_the_old_chart(
    tmp_path, capsys, report, output, message
):
    (tmp_path / "chart.svg").write_text("old")
    assert chart(tmp_path, report, output) == 2
    assert message in capsys.readouterr().err and (tmp_path / "chart.svg").read_text() == "old"


def test_without_matplotlib_it_names_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench_chart, "find_spec", lambda name: None)
    assert chart(tmp_path, REPORT) == 2 and "corex-ops[chart]" in capsys.readouterr().err
