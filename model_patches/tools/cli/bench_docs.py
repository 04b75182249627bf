"""`corex-ops bench docs`: writes the stored reports into the manual's marked regions and chart."""

import argparse
import json
import re
from pathlib import Path

from model_patches.tools.cli import bench_chart, bench_report, sweep_report, verify
from model_patches.tools.cli.bench_report import Report
from model_patches.tools.errors import CommandError

_REGION = re.compile(r"^<!-- results: (\S+) -->$((?:(?!^<!-- ).)*)(<!-- end -->)?", re.M | re.S)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", nargs="?", type=Path, default=Path(), help="the checkout")


def _ops_table(report: Report) -> list[list[str]]:
    rows = [["op", "tokens", "ours, µs", "vLLM, µs", "torch, µs", "floor, µs"]]
    for result in report["results"]:
        times = *(result[side]["us"] for side in ("corex", "vllm", "torch")), result["floor_us"]
        cells = [f"{us:.1f}" if us else "" for us in times]
        rows.append([f"`{result['op']}`", str(result["tokens"]), *cells])
    return rows


def _setting(report: Report) -> str:
    name = bench_report.title(report) if "cases" in report else report.get("model", "The sweep")
    where = f", on {report['device']}" if "device" in report else ""
    versions = ", ".join(map(" ".join, report.get("versions", {}).items()))
    return name + where + (versions and f" with {versions}")


def _region(report: Report) -> str:
    parts = [f"{_setting(report)}."]
    if commands := report.get("commands"):
        parts.append("\n".join(["```sh", *commands, "```"]))
    notes = []
    if "cases" in report:
        head, *rows = bench_report.table(report)
        notes = [f"- {note}" for note in bench_report.notes(report)]
    elif "cells" in report:
        head, *rows = sweep_report.summary(report)
    else:
        head, *rows = _ops_table(report) if "results" in report else verify.table(report)
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n\n".join(filter(None, [*parts, "\n".join(lines), "\n".join(notes)]))


def run(args: argparse.Namespace) -> int:
    folder, regions, headlines, charted = args.root / "docs" / "results", {}, [], []
    sweeps = []
    for file in sorted(folder.glob("*.json")):
        try:
            report = json.loads(file.read_text("utf-8"))
            regions[file.stem] = _region(report)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CommandError(f"{file} is no whole report: {error!r}") from error
        if "cells" in report:
            sweeps.append(file)
        if "cases" in report and any(case["speedup"] for case in report["cases"]):
            charted.append(file)
            if sentence := bench_report.headline_sentence(report):
                headlines.append(f"- **{_setting(report)}.** {sentence}")
    if not charted:
        raise CommandError(f"{folder} holds no report of bench model with both sides")
    regions["headline"] = "\n".join(headlines)

    def filled(found: re.Match[str]) -> str:
        if found[1] not in regions or not found[3]:
            raise CommandError(
                f"the region {found[1]} needs <!-- end -->, and a report in {folder}"
            )
        return f"<!-- results: {found[1]} -->\n{regions[found[1]]}\n<!-- end -->"

    files = [*args.root.glob("README.md"), *args.root.glob("docs/*.md")]
    pages = {file: _REGION.sub(filled, file.read_text("utf-8")) for file in files}
    bench_chart.draw(charted, folder / "speed.svg")
    for file in sweeps:
        bench_chart.draw([file], file.with_suffix(".svg"))
    for file, page in pages.items():
        file.write_text(page, "utf-8")
    return 0
