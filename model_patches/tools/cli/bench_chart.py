"""`corex-ops bench chart`: draws the reports of `bench model --json`."""

import argparse
import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from model_patches.tools.cli import bench_report
from model_patches.tools.errors import CommandError

_FORMATS = ("svg", "png", "pdf")
_COLOURS = "#9aa0a6", "#1a73e8", "#f9ab00"  # baseline, plugin, floor
_BAR = 0.27


class _Row(NamedTuple):
    name: str
    times: tuple[float, float, float | None]  # baseline, plugin, floor
    labels: tuple[str, str, str]


class _Panel(NamedTuple):
    title: str
    against: str
    rows: list[_Row]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="JSON", help="a panel for each")
    parser.add_argument("--output", type=Path, required=True, help=f"a file: {', '.join(_FORMATS)}")


def _read_row(case: dict[str, Any]) -> _Row:
    floor = case.get("floor_ms")
    times = float(case["baseline_ms"]), float(case["plugin_ms"]), floor and float(floor)
    if not (times[0] > 0 and times[1] > 0):
        raise ValueError(f"a time of {case['case']!r} is not positive")
    theirs, ours = (bench_report.shown(case, side) for side in ("baseline", "plugin"))
    labels = theirs, f"{ours}, {times[0] / times[1]:.2f}×", f"{floor or 0:.2f} ms"
    return _Row(case["case"], times, labels)


def _read_panel(file: Path) -> _Panel:
    try:
        report = json.loads(file.read_text(encoding="utf-8"))
        title = f"{bench_report.title(report)}\n{report['device']}"
        cases = [c for c in report["cases"] if None not in (c["plugin_ms"], c["baseline_ms"])]
        if not cases:
            raise ValueError("it has no cases that both sides timed")
        return _Panel(title, report["against"], [_read_row(case) for case in cases])
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CommandError(f"{file} is no report of bench model --json: {cause}") from error


def _draw_panel(axes: Any, panel: _Panel) -> None:
    """The cases take from 2 to 150 ms, so each is scaled to its baseline."""
    for side, legend in enumerate((panel.against, "plugin", "memory floor")):
        shown = {i: row for i, row in enumerate(panel.rows) if row.times[side]}
        bars = axes.barh(
            [i + (side - 1) * _BAR for i in shown],
            [(row.times[side] or 0) / row.times[0] for row in shown.values()],
            _BAR,
            color=_COLOURS[side],
            label=legend if shown else None,
        )
        labels = [row.labels[side] for row in shown.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8, weight="bold" if side == 1 else None)
    axes.set_yticks(range(len(panel.rows)), [row.name for row in panel.rows])
    axes.set(title=panel.title, xticks=[], ylim=(len(panel.rows) - 0.5, -0.5))
    axes.margins(x=0.6)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.4, 0), ncols=3, frameon=False)


def _render(panels: list[_Panel], kind: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    # With a salt and no date, the same reports give the same SVG.
    style = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "corex-ops"}
    with matplotlib.rc_context(style):
        height = 1 + 0.45 * max(len(panel.rows) for panel in panels)
        figure = Figure((6.4 * len(panels), height), layout="constrained")
        for number, panel in enumerate(panels, start=1):
            _draw_panel(figure.add_subplot(1, len(panels), number), panel)
        image = io.BytesIO()
        metadata = {"Date": None, "Creator": None} if kind == "svg" else None
        figure.savefig(image, format=kind, dpi=150, metadata=metadata)
    return image.getvalue()


def draw(reports: list[Path], output: Path) -> None:
    kind = output.suffix[1:].lower()
    if kind not in _FORMATS:
        raise CommandError(f"--output is {output}; expected .{', .'.join(_FORMATS)}")
    panels = [_read_panel(file) for file in reports]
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
