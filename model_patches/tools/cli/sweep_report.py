"""The report of `bench ops --sweep`: its cells, and the losses and cliffs among them."""

import json
import statistics
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from model_patches.tables import format_table
from model_patches.tools.cli.bench_report import Report
from model_patches.tools.errors import CommandError
from model_patches.tools.op_bench.rivals import OURS

Cell = dict[str, Any]

ROW = "model", "weights", "ranks", "job"
_BEHIND, _CLIFF = 1.03, 1.10


def _place(cell: Cell) -> tuple[Any, ...]:
    return tuple(cell[key] for key in (*ROW, "tokens"))


class Cells:
    """With a file, it starts from that one's cells, and a new timing replaces an old one."""

    def __init__(self, head: Report, file: Path | None) -> None:
        self._head, self._file, self._cells = head, file, dict[tuple[Any, ...], Cell]()
        try:
            if file and file.exists() and (stored := json.loads(file.read_bytes() or "{}")):
                self._cells = {_place(cell): cell for cell in stored["cells"]}
                if other := [k for k in ("device", "dtype", "versions") if stored[k] != head[k]]:
                    raise CommandError(
                        f"{file} is a report of another {other[0]}: {stored[other[0]]}"
                    )
                head["commands"] = list(dict.fromkeys(stored["commands"] + head["commands"]))
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise CommandError(f"cannot add cells to {file}: {error!r}") from error

    def add(self, place: tuple[Any, ...], kernel: str, timing: dict[str, Any]) -> None:
        named: Cell = dict(zip((*ROW, "tokens"), place, strict=True))
        cell = self._cells.setdefault(place, named | {"us": {}, "unavailable": {}})
        for results, key in (cell["us"], "us"), (cell["unavailable"], "reason"):
            results.pop(kernel, None)
            results |= {kernel: timing[key]} if key in timing else {}
        if kernel == OURS:
            cell["path"] = timing.get("path")

    def save(self) -> Report:
        cells = [self._cells[place] for place in sorted(self._cells)]
        for cell in cells:
            theirs = {kernel: us for kernel, us in cell["us"].items() if kernel != OURS}
            best = cell["best"] = min(theirs, key=theirs.__getitem__, default=None)
            is_pair = best and OURS in cell["us"]
            cell["speedup"] = cell["us"][best] / cell["us"][OURS] if is_pair else None
        behind = [cell for cell in cells if (cell["speedup"] or 1) * _BEHIND < 1]
        report = self._head | {"cells": cells, "behind": behind, "cliffs": list(_cliffs(cells))}
        if self._file:
            draft = self._file.with_name(f"{self._file.name}.draft")
            try:
                draft.write_text(json.dumps(report) + "\n")
                draft.replace(self._file)  # A killed run leaves a whole file.
            except OSError as error:
                raise CommandError(f"cannot write {self._file}: {error.strerror}") from error
        return report


def rows_of(cells: list[Cell]) -> dict[tuple[Any, ...], list[Cell]]:
    return {row: list(run) for row, run in groupby(cells, lambda cell: _place(cell)[:-1])}


def _cliffs(cells: list[Cell]) -> Iterator[Cell]:
    """Where our time falls with more tokens, or rises by more than they explain."""
    for row in rows_of([cell for cell in cells if OURS in cell["us"]]).values():
        for pair in pairwise(row):
            (few, many), us = [cell["tokens"] for cell in pair], [cell["us"][OURS] for cell in pair]
            # One more token reads no more weights, unless it brings its own experts.
            explained = 1 if many == few + 1 and row[0]["job"] != "moe" else many / few
            if not 1 / _CLIFF <= us[1] / us[0] <= explained * _CLIFF:
                found = {"tokens": [few, many], "us": us, "paths": [cell["path"] for cell in pair]}
                yield {key: row[0][key] for key in ROW} | found


def summary(report: Report) -> list[list[str]]:
    """A row for each format."""
    rows = [["weights", "cells", "least", "median", "most", "over 3% behind", "over 10%", "cliffs"]]
    for weights in dict.fromkeys(cell["weights"] for cell in report["cells"]):
        gains = [c["speedup"] for c in report["cells"] if c["weights"] == weights and c["speedup"]]
        cliffs = sum(cliff["weights"] == weights for cliff in report["cliffs"])
        behind = [sum(gain * limit < 1 for gain in gains) for limit in (_BEHIND, _CLIFF)]
        rows.append(
            [f"`{weights}`", str(len(gains)), *_spread(gains), *map(str, (*behind, cliffs))]
        )
    return rows


def _spread(gains: list[float]) -> list[str]:
    return [f"{of(gains):.2f}×" if gains else "-" for of in (min, statistics.median, max)]


def _section(title: str, heads: tuple[str, ...], rows: list[tuple[Cell, list[Any]]]) -> str:
    lines = [[*(str(cell[key]) for key in ROW), *map(str, rest)] for cell, rest in rows]
    return f"\n{title}:\n{format_table([[*ROW, *heads], *lines])}" if rows else f"\n{title}: none."


def text(report: Report) -> str:
    overview, behind, cliffs = [], [], []
    failed: dict[tuple[str, str], list[Cell]] = {}
    for row in rows_of(report["cells"]).values():
        gains = [cell["speedup"] for cell in row if cell["speedup"]]
        tried = dict.fromkeys(kernel for cell in row for kernel in cell["us"] if kernel != OURS)
        overview.append((row[0], [len(row), *_spread(gains), ", ".join(tried)]))
        for cell in row:
            for failure in cell["unavailable"].items():
                failed.setdefault(failure, []).append(cell)
    for cell in report["behind"]:
        times = [f"{cell['us'][kernel]:.1f}" for kernel in (OURS, cell["best"])]
        rest = cell["tokens"], *times, cell["best"], f"{cell['speedup']:.2f}×", cell["path"]
        behind.append((cell, list(rest)))
    for cliff in report["cliffs"]:
        steps = "{} to {}".format(*cliff["tokens"]), "{:.1f} to {:.1f}".format(*cliff["us"])
        cliffs.append((cliff, [*steps, ", then ".join(dict.fromkeys(cliff["paths"]))]))
    return "\n".join(
        [
            _section(
                f"Speed-up over vLLM's best kernel, in {report['dtype']} on {report['device']}",
                ("cells", "least", "median", "most", "beside"),
                overview,
            ),
            _section(
                f"More than {_BEHIND - 1:.0%} behind",
                ("tokens", "ours, µs", "vLLM, µs", "kernel", "speed-up", "our path"),
                behind,
            ),
            _section("Cliffs", ("tokens", "µs", "our path"), cliffs),
            *(
                f"{kernel} is unavailable in {len(cells)} cells, such as "
                f"{' '.join(map(str, _place(cells[0])))}: {reason}"
                for (kernel, reason), cells in failed.items()
            ),
        ]
    )
