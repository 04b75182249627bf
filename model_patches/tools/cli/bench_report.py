"""The report of `bench model`: each engine's run, and what follows from the runs."""

import fcntl
import json
import re
from pathlib import Path
from typing import Any

from model_patches.tables import format_table
from model_patches.tools.errors import CommandError

Report = dict[str, Any]

SIDES = "plugin", "baseline"
_IDENTITY = "model", "layers", "share_of", "against", "device", "versions"


def drafts_suffix(run: Report) -> str:
    """What a run adds to its rows' titles. MTP goes unnamed."""
    words = run["drafts"], run.get("drafter"), "drafts"
    return ", " + " ".join(str(word) for word in words if word) if run["drafts"] else ""


def _best(runs: list[Report], side: str, name: str) -> Report:
    """Its quickest result, or else why there is none."""
    own = [run for run in runs if run["side"] == side and name in run["rows"]]
    tried = [run["rows"][name] | {"args": run["args"]} for run in own]
    return min(tried, key=lambda result: result.get("ms", float("inf")), default={})


def _break_even(runs: list[Report], side: str, name: str) -> float | None:
    """The tokens a step at which a decode row with drafts is as quick as that without."""
    run = next(run for run in runs if name in run["rows"])
    if not (run["drafts"] and name.startswith("decode")):
        return None
    drafted, plain = (_best(runs, side, n) for n in (name, name.removesuffix(drafts_suffix(run))))
    return drafted["ms"] / plain["ms"] if "ms" in drafted and "ms" in plain else None


def _cases(runs: list[Report], speed: float | None) -> list[Report]:
    cases = []
    for name in dict.fromkeys(name for run in runs for name in run["rows"]):
        ours, theirs = (_best(runs, side, name) for side in SIDES)
        both, moved = "ms" in ours and "ms" in theirs, ours.get("bytes")
        case = {"case": name, "plugin_ms": ours.get("ms"), "baseline_ms": theirs.get("ms")}
        case["speedup"] = theirs["ms"] / ours["ms"] if both else None
        case["floor_ms"] = moved / speed * 1e3 if moved and speed else None
        case["distinct_experts"] = ours.get("distinct_experts")
        case["break_even"] = {side: _break_even(runs, side, name) for side in SIDES}
        cases.append(case | {"plugin": ours, "baseline": theirs})
    return cases


def with_runs(report: Report, runs: list[Report]) -> Report:
    """A row that an engine has timed again replaces its earlier result."""
    merged: dict[str, Report] = {}
    for run in [*report.get("runs", []), *runs]:
        key = json.dumps([run["side"], drafts_suffix(run), run["args"]], sort_keys=True)
        old = merged.get(key, {"rows": {}})
        merged[key] = old | run | {"rows": old["rows"] | run["rows"]}
    runs = sorted(merged.values(), key=lambda run: (run["drafts"], SIDES.index(run["side"])))

    def first(figure: str, side: str) -> Any:
        found = (run.get(figure) for run in runs if run["side"] == side)
        return next((value for value in found if value is not None), None)

    speed = first("bytes_per_second", "plugin")
    report = report | {"bytes_per_second": speed, "cases": _cases(runs, speed)}
    for figure in "cache_tokens", "init_engine_seconds", "weights_gib":
        report[figure] = {side: first(figure, side) for side in SIDES}
    return report | {"headline": headline(report), "runs": runs}


def add_to_file(file: Path, report: Report, runs: list[Report]) -> Report:
    """Several commands may add to one file at once."""
    try:
        with file.open("a+", encoding="utf-8") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            stream.seek(0)
            stored = json.loads(stream.read() or "{}") or report | {"runs": []}
            if other := [key for key in _IDENTITY if stored.get(key) != report.get(key)]:
                theirs = stored.get(other[0])
                raise CommandError(f"{file} is a report of another {other[0]}: {theirs}")
            commands = list(dict.fromkeys(stored["commands"] + report["commands"]))
            report = with_runs(stored | {"commands": commands}, runs)
            stream.truncate(0)
            stream.write(json.dumps(report, indent=2) + "\n")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise CommandError(f"cannot add runs to {file}: {error!r}") from error
    return report


def headline(report: Report) -> Report | None:
    """Each side's lowest ms a token for one user, with or without drafts, sampled if timed."""
    for style in ", sampled", "":
        pattern = rf"decode, batch 1{style}(, \d+ drafts)?"
        cases = [
            c for c in report["cases"] if re.fullmatch(pattern, c["case"]) and c["baseline_ms"]
        ]
        # Only rows that the baseline has timed, so that its failure cannot flatter us.
        if any(case["plugin_ms"] for case in cases):
            best: Report = {}
            for side in SIDES:
                ms, name = min(
                    (c[f"{side}_ms"] / c.get(side, {}).get("tokens_a_step", 1), c["case"])
                    for c in cases
                    if c[f"{side}_ms"]
                )
                best |= {f"{side}_ms_a_token": ms, f"{side}_case": name}
            return best | {"speedup": best["baseline_ms_a_token"] / best["plugin_ms_a_token"]}
    return None


def headline_sentence(report: Report) -> str:
    if not (best := headline(report)):
        return ""
    return (
        "One user gets a token every {plugin_ms_a_token:.2f} ms ({plugin_case}), and from "
        "{against} every {baseline_ms_a_token:.2f} ms ({baseline_case}): {speedup:.2f}× as fast."
    ).format(**best, against=report["against"])


def title(report: Report) -> str:
    notes = [f"{report['layers']} layers"] if report["layers"] else []
    if ranks := report.get("share_of"):
        notes.append(f"the share of one rank of {ranks} without collectives")
    return ", ".join([report["model"], *notes, *["random weights"] * report["random_weights"]])


def shown(case: Report, side: str) -> str:
    result, ms = case.get(side, {}), case[f"{side}_ms"]
    if ms is None:
        return "failed" if "error" in result else "cannot run" if "skipped" in result else "not run"
    forms = {
        "tokens_a_second": "{:.0f} tokens/s",
        "p99_gap_ms": "p99 gap {:.0f} ms",
        "first_token_ms": "first token {:.0f}",
        "recomputed_tokens": "{:.0f} tokens again",
    }
    parts = [form.format(result[key]) for key, form in forms.items() if key in result]
    if "tokens_a_second" in result:
        return ", ".join(parts)
    return ", ".join([f"{ms:.0f} ms", *parts]) if parts else f"{ms:.2f} ms"


def _pair(form: str, ours: float | None, theirs: float | None) -> str:
    return " / ".join(form.format(value) for value in (ours, theirs) if value) if ours else ""


def table(report: Report) -> list[list[str]]:
    """Without the columns that are empty."""
    against = report["against"]
    heads = "speed-up", "floor, ms", "host, ms", "experts a layer", "tokens a step", "break-even"
    rows = [["", "plugin", against, *heads, f"{against}'s best with"]]
    for case in report["cases"]:
        ours, theirs = (case.get(side, {}) for side in SIDES)
        each, options = ours.get("tokens_a_step", 1), theirs.get("args")
        figures = [
            ("{:.2f}×", case["speedup"]),
            ("{:.2f}", case.get("floor_ms")),
            ("{}", _pair("{:.2f}", ours.get("host_ms"), theirs.get("host_ms"))),
            ("{}", _pair("{:.1f}", case.get("distinct_experts"), theirs.get("distinct_experts"))),
            ("{:.1f}", each > 1 and each),
            ("{:.2f}", case.get("break_even", {}).get("plugin")),
            ("`{}`", case["baseline_ms"] and options and json.dumps(options)),
        ]
        cells = [form.format(value) if value else "" for form, value in figures]
        rows.append([case["case"], *(shown(case, side) for side in SIDES), *cells])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def notes(report: Report) -> list[str]:
    forms = {
        "cache_tokens": "KV cache: {plugin} tokens, and stock's {baseline}",
        "weights_gib": "weights: {plugin:.2f} GiB, and stock's {baseline:.2f}",
        "init_engine_seconds": "init engine: {plugin:.1f} s, and stock's {baseline:.1f} s",
    }
    lines = [form.format(**report[key]) for key, form in forms.items() if all(report[key].values())]
    if any(case.get("break_even", {}).get("plugin") for case in report["cases"]):
        lines.append("break-even: above so many tokens a step, the plugin is quicker with drafts")
    for run in report.get("runs", []):
        who = f"{run['side']} {json.dumps(run['args'])}".removesuffix(" {}")
        for name, result in run["rows"].items():
            if cause := result.get("error") or result.get("skipped"):
                lines.append(f"{who} did not time {name}: {cause}")
    return lines


def text(report: Report) -> str:
    lines = [f"\n{title(report)}, on {report['device']}:", format_table(table(report))]
    return "\n".join(filter(None, [*lines, headline_sentence(report), *notes(report)]))
