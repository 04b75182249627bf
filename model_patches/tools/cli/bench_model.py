"""`corex-ops bench model`: the plugin and its baseline, one after the other on the same device."""

import argparse
import json
import re
import shutil
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from model_patches.tools.cli import arguments, bench_drafts, bench_report, bench_rows
from model_patches.tools.cli.arguments import counts, json_object
from model_patches.tools.cli.bench_report import Report
from model_patches.tools.cli.bench_rows import Row
from model_patches.tools.compare.bench_runner import run_calls
from model_patches.tools.compare.process import SIDES, Call, EngineError, plugin_report
from model_patches.tools.compare.workloads import REPEATS, WARM_STEPS
from model_patches.tools.errors import CommandError, progress

# vLLM gives these only in its log. The first leaves out imports and loading.
_LOGGED = {
    "init_engine_seconds": r"init engine \(.*?\) took ([\d.]+) s",
    "weights_gib": r"Model loading took (-?[\d.]+) GiB",  # On a CPU, the whole machine's change.
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_shared(parser)
    add, sides = parser.add_argument, ("stock", "transformers")
    share = "cut random weights to one of N tensor-parallel ranks' share, with no collectives"
    add("--share-of", type=arguments.positive, metavar="N", help=share)
    add("--against", choices=sides, help="default: stock with a GPU, else transformers")
    add("--baseline-python", metavar="PYTHON", help="runs the baseline in another environment")
    variants = "options for the baseline alone. Repeat it, and each row takes the best"
    add("--baseline-args", type=json_object, action="append", metavar="JSON", help=variants)
    add("--rows", type=bench_rows.row, nargs="+", metavar="ROW", help=bench_rows.SYNTAX)
    add("--batches", type=counts, help="greedy decoding; default: 1,4,16,64 with a GPU, else 1,4")
    add("--prompts", type=counts, help="default: 512,2048,8192 with a GPU, else 512")
    add("--contexts", type=counts, default=[], help="also decode after prompts of these lengths")
    add("--steps", type=arguments.positive, help="in a timed run; default: 48 with a GPU, else 16")
    bench_drafts.add_arguments(parser)
    add("--only", choices=bench_report.SIDES, help="run one side")
    add("--report", type=Path, metavar="FILE", help="add the results to this JSON report")
    add("--lock", metavar="FILE", help="commands that share it import at once and time in turn")


def _planned_runs(args: argparse.Namespace) -> list[Report]:
    runs = []
    is_users = not max(args.drafts) and "speculative_config" in args.engine_args
    for side in [args.only] if args.only else bench_report.SIDES:
        for drafts in args.drafts:
            for variant in (side == "baseline" and args.baseline_args) or [{}]:
                if not drafts and not is_users:
                    variant = {k: v for k, v in variant.items() if k != "speculative_config"}
                run = {"side": side, "drafts": drafts, "args": variant}
                run |= {"drafter": args.drafter} if drafts and args.drafter != "mtp" else {}
                if run not in runs:
                    runs.append(run)
    return runs


def _options(
    args: argparse.Namespace, run: Report, options: dict[str, Any], drafter: dict[str, Any]
) -> dict[str, Any]:
    options = options | args.engine_args | run["args"]
    if max(args.drafts) and not run["drafts"]:  # What the drafts are measured against.
        return {name: value for name, value in options.items() if name != "speculative_config"}
    drafts = run["drafts"]
    section = drafter | bench_drafts.synthetic(drafts, args.acceptance) if drafts else {}
    for changes in args.engine_args, run["args"]:
        section |= changes.get("speculative_config") or {}
    return options | ({"speculative_config": section} if section else {})


def _measure(
    run: Report, rows: list[Row], steps: int, folder: str, job: dict[str, Any], **how: Any
) -> None:
    """Fills `run`, even if the command is stopped."""
    # A grammar refuses the drafts that are accepted by decree.
    rows = [row for row in rows if not (run["drafts"] and "structured" in row.style)]
    named = {row.title + bench_report.drafts_suffix(run): row for row in rows}
    calls: dict[str, Call] = {name: row.call(steps) for name, row in named.items()}
    for name, row in named.items():
        if row.kind == "decode" and not run["drafts"] and job["side"] != "transformers":
            keys = row.prompt + WARM_STEPS + REPEATS * steps // 2
            calls[f"load of {name}"] = "step_load", {"batch": row.size, "keys": keys}
    if run["side"] == "plugin":
        calls |= {"paths": ("paths_taken", {}), "memory": ("memory_speed", {})}
    results: dict[str, Any] = {}
    log, cause = "", "the command was stopped"
    try:
        log = run_calls(calls, results, folder, job, **how)
    except EngineError as error:
        progress(str(error))
        cause = error.cause
    finally:
        run["rows"] = {name: results.get(name, {"error": cause}) for name in named}
        for name, result in run["rows"].items():
            load = results.get(f"load of {name}", {})
            result |= {key: load[key] for key in load.keys() & {"bytes", "distinct_experts"}}
        if "kv_cache_memory_bytes" not in job["options"]:
            run["cache_tokens"] = results.get("cache_tokens")
        run["bytes_per_second"] = results.get("memory", {}).get("bytes_per_second")
    run |= {key: float(hit[1]) for key, form in _LOGGED.items() if (hit := re.search(form, log))}
    if isinstance(results.get("paths"), list):
        timed, run["rows"] = run["rows"], {}  # They are kept only if they are ours.
        arguments.ops_that_ran(results["paths"])
        run["rows"] = timed
        progress(plugin_report(log))


def _errors(runs: list[Report]) -> list[str | None]:
    return [result.get("error") for run in runs for result in run["rows"].values()]


def run(args: argparse.Namespace) -> int:
    gpu = arguments.has_gpu()
    against = args.against or ("stock" if gpu else "transformers")
    rows, steps = bench_rows.chosen_rows(args, gpu), args.steps or (48 if gpu else 16)
    if all(min(args.drafts) and "structured" in row.style for row in rows):
        raise CommandError("there is nothing to time: no rows, or only structured ones with drafts")
    bench_drafts.check(args)
    if args.baseline_python and not shutil.which(args.baseline_python):
        raise CommandError(f"--baseline-python is {args.baseline_python}, which is no program")
    required, is_random = arguments.require_our_layers(), arguments.is_size(args.model)
    report = {"model": args.model, "layers": args.layers, "random_weights": is_random}
    report |= arguments.provenance(args) | {"against": against, "share_of": args.share_of}
    report["flashinfer"] = find_spec("flashinfer") is not None

    def added(runs: list[Report]) -> Report:
        if args.report:
            return bench_report.add_to_file(args.report, report, runs)
        return bench_report.with_runs(report, runs)

    # vLLM draws random weights by itself, in no time and with no file.
    no_file = against == "stock" and is_random
    options = bench_rows.engine_options(rows, steps, gpu) | {"dtype": args.dtype}
    options |= {"load_format": "dummy"} if no_file else {}
    runs = _planned_runs(args)
    with ExitStack() as stack:
        model = arguments.model_folder(
            args.model, args.layers, weights=not no_file, ranks=args.share_of
        )
        folder = stack.enter_context(model)
        report = added([])  # Refuses another's file before any time is spent.
        config = arguments.read_config(folder)
        text = config.get_text_config().to_dict()
        drafter = stack.enter_context(bench_drafts.drafter(args, text))
        options["max_model_len"] = min(options["max_model_len"], text["max_position_embeddings"])
        # The prompts are token ids, but a grammar and vLLM's image processor need a tokenizer.
        has_grammar = any("structured" in row.style for row in rows)
        options["skip_tokenizer_init"] = not (has_grammar or hasattr(config, "vision_config"))
        for number, each in enumerate(runs, start=1):
            is_ours = each["side"] == "plugin"
            side = "plugin" if is_ours else against
            progress(f"Starting {side} ({number} of {len(runs)}): {json.dumps(each)}")
            job: dict[str, Any] = {"side": side, "engine": SIDES[side][0], "lock": args.lock}
            job["options"] = _options(args, each, options, drafter)
            how = {"environment": required} if is_ours else {"python": args.baseline_python}
            try:
                _measure(each, rows, steps, folder, job, **how)
            finally:
                report = added([each])
            was_ours_last = is_ours and number == len(set(args.drafts))
            if was_ours_last and all(causes := _errors(runs[:number])):
                raise CommandError(f"the plugin timed nothing: {causes[0]}")
    print(json.dumps(report, indent=2) if args.json else bench_report.text(report))
    return int(any(_errors(runs)))
