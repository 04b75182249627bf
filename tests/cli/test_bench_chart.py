import json
import shutil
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


def test_the_manual_and_its_chart_are_those_of_the_stored_reports(tmp_path):
    shutil.copytree(DOCS, tmp_path / "docs")
    shutil.copy(DOCS.parent / "README.md", tmp_path)
    assert main(["bench", "docs", str(tmp_path)]) == 0
    for page in tmp_path.rglob("*.md"):
        committed = DOCS.parent / page.relative_to(tmp_path)
        assert page.read_bytes() == committed.read_bytes(), "run: make results"
    assert texts(tmp_path / "docs/results/speed.svg") == texts(DOCS / "results/speed.svg")


def test_each_kind_of_report_fills_its_region(tmp_path, capsys):
    made = {"commands": ["corex-ops it"], "device": "a card", "versions": {"vllm": "1.2"}}
    timed = {"corex": {"us": 6.06}, "vllm": {"us": None}, "torch": {"us": 12}, "floor_us": 5}
    cases = [
        case | {"speedup": case["baseline_ms"] / case["plugin_ms"]} for case in REPORT["cases"]
    ]
    figures = "cache_tokens", "weights_gib", "init_engine_seconds"
    unknown = {figure: {"plugin": None} for figure in figures}
    reports = {
        "model": REPORT | unknown | {"cases": cases},
        "ops": {"model": "mine", "results": [{"op": "linear", "tokens": 1} | timed]},
        "errors": {"model": "mine", "phases": {"prefill": {"tokens": 1536, "mean": 0.06412}}},
    }
    (tmp_path / "docs/results").mkdir(parents=True)
    for name, report in reports.items():
        (tmp_path / f"docs/results/{name}.json").write_text(json.dumps(report | made))
    regions = [
        f"<!-- results: {name} -->\nstale\n<!-- end -->\n" for name in (*reports, "headline")
    ]
    readme = tmp_path / "README.md"
    readme.write_text("prose\n".join(regions))
    assert main(["bench", "docs", str(tmp_path)]) == 0
    page = readme.read_text("utf-8")
    assert "stale" not in page and page.count("prose") == page.count("corex-ops it") == 3
    assert page.count("on a card with vllm 1.2") == 4 and "2.50× as fast" in page
    assert (
        "| `linear` | 1 | 6.1 |  | 12.0 | 5.0 |" in page and "| prefill | 1536 | 0.0641 |" in page
    )

    for broken in "<!-- results: gone -->\n<!-- end -->", "<!-- results: ops -->\n" + regions[0]:
        readme.write_text(broken)
        assert main(["bench", "docs", str(tmp_path)]) == 2
        assert "needs <!-- end -->" in capsys.readouterr().err and readme.read_text() == broken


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
