"""`corex-ops bench ops`: each op beside its torch fallback and vLLM's kernel."""

import argparse
import json
from itertools import product
from pathlib import Path
from typing import Any

from model_patches.tables import format_table
from model_patches.tools.cli import arguments, bench_sweep
from model_patches.tools.cli.bench_sweep import chosen
from model_patches.tools.errors import CommandError, progress
from model_patches.tools.op_bench import rivals


def _names(text: str) -> list[str]:
    return text.split(",")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help=f"default: all. In a sweep: {', '.join(rivals.JOBS)}")
    shapes = f"whose shapes: a checkpoint, or {arguments.SIZE_NAMES}; default: 35B-A3B"
    add("--model", metavar="DIR_OR_NAME", help=shapes)
    add("--tp", type=arguments.counts, metavar="N", help="time one rank of N")
    add("--tokens", type=arguments.counts, metavar="N,N", help="default: 1")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    formats = f"the format of projections and experts: {', '.join(rivals.FORMATS)}"
    add("--weights", type=_names, metavar="FORMAT", help=formats)
    add("--device", choices=("cuda", "cpu"), help="default: a GPU if there is one")
    arguments.add_shared(parser, "--json")
    lists = "--model, --tp and --weights then take lists, and by default everything is timed"
    add = parser.add_argument_group("the sweep", lists).add_argument
    add("--sweep", action="store_true", help="time the blocks beside vLLM's best kernel")
    add("--kernels", type=_names, help=f"some of {', '.join([rivals.OURS, *rivals.BACKENDS])}")
    add("--report", type=Path, metavar="FILE", help="add the cells to this JSON file as they come")


def _config(model: str, ranks: int) -> dict[str, Any]:
    from model_patches.dispatch.config import require_split
    from model_patches.tools.doctor import config as configs
    from model_patches.tools.doctor.findings import Findings

    config = configs.read(model, Findings())
    if reason := configs.why_not_served(config):
        raise CommandError(reason)
    require_split(text := configs.text_entries(config, Findings()), ranks)
    return text


def _device(asked: str | None) -> Any:
    import torch

    from corex_ops.support import why_no_kernels

    if asked == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device is cuda, but torch finds no GPU")
    device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
    if reason := why_no_kernels(device):
        raise CommandError(f"{reason}. `corex-ops doctor` says how to mend it")
    return device


def run(args: argparse.Namespace) -> int:
    if [] in (args.tokens, args.tp):
        raise CommandError("--tokens or --tp is empty, so there is nothing to time")
    if args.sweep:
        models = product(
            _names(args.model) if args.model else rivals.SIZES, args.tp or rivals.RANKS
        )
    elif args.kernels or args.report or len(args.tp or ()) > 1 or len(args.weights or ()) > 1:
        raise CommandError("--kernels, --report and lists of ranks or formats need --sweep")
    else:
        models = product(["35B-A3B" if args.model is None else args.model], args.tp or [1])
    configs, device = {pair: _config(*pair) for pair in models}, _device(args.device)

    import torch

    cpu = f"CPU, threads: {torch.get_num_threads()}"
    head = arguments.provenance(args) | {"dtype": args.dtype, "torch": str(torch.__version__)}
    head["device"] = torch.cuda.get_device_name() if device.type == "cuda" else cpu
    return (bench_sweep.run if args.sweep else _time_ops)(args, configs, device, head)


def _time_ops(args: argparse.Namespace, configs: dict[Any, Any], device: Any, head: Any) -> int:
    import torch

    from model_patches.tools.op_bench.cases import CASES, QUANTIZED_CASES, applies
    from model_patches.tools.op_bench.inputs import Inputs
    from model_patches.tools.op_bench.measure import Bench

    (((model, ranks), config),) = configs.items()
    if "num_experts" not in config:
        raise CommandError(f"{model} is a dense model, and the cases take an MoE one's shapes")
    (weights,) = chosen("format", args.weights or ["plain"], rivals.FORMATS)
    ops = chosen("op", args.ops, list(CASES if weights == "plain" else QUANTIZED_CASES))
    jobs = [(op, tokens) for op in ops for tokens in args.tokens or [1] if applies(op, tokens)]
    if not jobs:
        raise CommandError(
            "a GDN prefill takes at least 2 tokens, a decode step at most 256, and drafts 16"
        )

    progress("Measuring the memory's speed")
    bench = Bench(Inputs(config, ranks, device, getattr(torch, args.dtype), weights))
    report = head | {"model": model, "ranks": ranks, "weights": weights}
    report |= {"bytes_per_second": bench.bytes_per_second, "results": bench.run(jobs, progress)}
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return int(any(result["corex"]["us"] is None for result in report["results"]))


def _text(report: dict[str, Any]) -> str:
    sides = {"corex": "corex", "torch": "torch", "vllm": "vLLM"}
    heads = [text for title in sides.values() for text in (f"{title}, µs", "of floor")]
    rows = [["op", "tokens", "floor, µs", *heads]]
    notes: dict[str, dict[str, None]] = {}
    for result in report["results"]:
        floor = result["floor_us"]
        row = [result["op"], str(result["tokens"]), "-" if floor is None else f"{floor:.2f}"]
        for side, title in sides.items():
            timing = result[side]
            if timing["us"] is None:
                row += ["unavailable" if timing["reason"] else "-", ""]
            else:
                mark = "*" if timing["reason"] else ""
                row += [f"{timing['us']:.1f}{mark}", f"{timing['share_of_floor']:.0%}"]
            if timing["reason"]:
                notes.setdefault(f"{title}: {timing['reason']}", {})[result["op"]] = None
        rows.append(row)
    rank = f", one rank of {report['ranks']}" if report["ranks"] > 1 else ""
    weights = "" if report["weights"] == "plain" else f" with {report['weights']} weights"
    return "\n".join(
        [
            f"\n{report['model']}{rank}, {report['dtype']}{weights}, on {report['device']}.",
            f"Floor: an op's bytes at the measured {report['bytes_per_second'] / 1e9:.0f} GB/s.",
            format_table(rows),
            *(f"{note} ({', '.join(ops)})" for note, ops in notes.items()),
        ]
    )
