"""`corex-ops bench chart`: draws the reports of `bench model --json` and of `bench ops --sweep`."""

import argparse
import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from model_patches.tools.cli import bench_report, sweep_report
from model_patches.tools.cli.bench_report import Report
from model_patches.tools.errors import CommandError
from model_patches.tools.op_bench.rivals import JOBS

_FORMATS = ("svg", "png", "pdf")
_COLOURS = "#9aa0a6", "#1a73e8", "#f9ab00"  # baseline, plugin, floor
_BAR, _MOST_COLUMNS = 0.27, 3
_DASHES = {1: "-", 2: "--", 4: ":"}  # by ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports", nargs="+", type=Path, metavar="JSON", help="of bench model, or of sweeps"
    )
    parser.add_argument("--output", type=Path, required=True, help=f"a file: {', '.join(_FORMATS)}")


def _sweep_panels(report: Report) -> list[Report]:
    """One for each model and format, with a line for each job and number of ranks."""
    panels: dict[str, Report] = {}
    rows = sweep_report.rows_of([cell for cell in report["cells"] if cell["speedup"]])
    for (model, weights, ranks, job), cells in rows.items():
        title = f"{model}, {weights}\n{report['device']}"
        points = [cell["tokens"] for cell in cells], [float(cell["speedup"]) for cell in cells]
        panels.setdefault(title, {"title": title, "lines": {}})["lines"][job, ranks] = points
    if not panels:
        raise ValueError("it has no cells that both sides timed")
    return list(panels.values())


def _read(file: Path) -> list[Report]:
    """Its panels, with only what both sides timed."""
    try:
        report = json.loads(file.read_text(encoding="utf-8"))
        if "cells" in report:
            return _sweep_panels(report)
        title = f"{bench_report.title(report)}\n{report['device']}"
        cases = [c for c in report["cases"] if None not in (c["plugin_ms"], c["baseline_ms"])]
        if not cases:
            raise ValueError("it has no cases that both sides timed")
        if wrong := [c["case"] for c in cases if not (c["plugin_ms"] > 0 and c["baseline_ms"] > 0)]:
            raise ValueError(f"a time of {wrong[0]!r} is not positive")
        return [{"title": title, "against": report["against"], "cases": cases}]
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CommandError(
            f"{file} is no report of bench model --json or a sweep: {cause}"
        ) from error


def _label(case: Report, side: str) -> str:
    gain = f", {case['baseline_ms'] / case['plugin_ms']:.2f}×"
    return bench_report.shown(case, side) + gain * (side == "plugin")


def _draw_bars(axes: Any, panel: Report) -> None:
    """The cases take from 2 to 150 ms, so each is scaled to its baseline."""
    cases = panel["cases"]
    legends = {"baseline": panel["against"], "plugin": "plugin", "floor": "memory floor"}
    for place, (side, legend) in enumerate(legends.items()):
        shown = {i: case for i, case in enumerate(cases) if case.get(f"{side}_ms")}
        lengths = [case[f"{side}_ms"] / case["baseline_ms"] for case in shown.values()]
        style = {"color": _COLOURS[place], "label": legend if shown else None}
        bars = axes.barh([i + (place - 1) * _BAR for i in shown], lengths, _BAR, **style)
        labels = [_label(case, side) for case in shown.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8, weight="bold" if place == 1 else None)
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases])
    axes.set(title=panel["title"], xticks=[], ylim=(len(cases) - 0.5, -0.5))
    axes.margins(x=0.6)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.4, 0), ncols=3, frameon=False)


def _draw_lines(axes: Any, panel: Report) -> None:
    for (job, ranks), points in panel["lines"].items():
        style = {"color": f"C{JOBS.index(job)}", "linestyle": _DASHES.get(ranks, "-.")}
        axes.plot(*points, marker=".", markersize=3, label=f"{job}, --tp {ranks}", **style)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title=panel["title"], xlabel="tokens", ylabel="speed-up over vLLM's best kernel")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=4, frameon=False, fontsize=7)


def _render(panels: list[Report], kind: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    # With a salt and no date, the same reports give the same SVG.
    style = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "corex-ops"}
    with matplotlib.rc_context(style):
        height = max(1 + 0.45 * len(p["cases"]) if "cases" in p else 4.5 for p in panels)
        columns = min(len(panels), _MOST_COLUMNS)
        rows = -(-len(panels) // columns)
        figure = Figure((6.4 * columns, height * rows), layout="constrained")
        for number, panel in enumerate(panels, start=1):
            draw_panel = _draw_bars if "cases" in panel else _draw_lines
            draw_panel(figure.add_subplot(rows, columns, number), panel)
        image = io.BytesIO()
        metadata = {"Date": None, "Creator": None} if kind == "svg" else None
        figure.savefig(image, format=kind, dpi=150, metadata=metadata)
    return image.getvalue()


def draw(reports: list[Path], output: Path) -> None:
    kind = output.suffix[1:].lower()
    if kind not in _FORMATS:
        raise CommandError(f"--output is {output}; expected .{', .'.join(_FORMATS)}")
    panels = [panel for file in reports for panel in _read(file)]
    if find_spec("matplotlib") is None:
        raise CommandError("this command needs matplotlib: pip install 'corex-ops[chart]'")
    image = _render(panels, kind)
    try:
        output.write_bytes(image)
    except OSError as error:
        raise CommandError(f"cannot write {output}: {error.strerror}") from error


def run(args: argparse.Namespace) -> int:
    draw(args.reports, args.output)
    return 0
