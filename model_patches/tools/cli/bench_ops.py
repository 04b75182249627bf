"""`corex-ops bench ops`: each op beside its torch fallback and vLLM's kernel."""

import argparse
import json
from typing import Any

from model_patches.tables import format_table
from model_patches.tools.cli import arguments
from model_patches.tools.errors import CommandError, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument(
        "--model",
        default="35B-A3B",
        metavar="DIR_OR_NAME",
        help=f"whose shapes: a checkpoint, or {arguments.SIZE_NAMES}; default: 35B-A3B",
    )
    parser.add_argument(
        "--tp", type=arguments.positive, default=1, metavar="N", help="time one rank of N"
    )
    parser.add_argument(
        "--tokens", type=arguments.counts, default=[1], metavar="N,N", help="default: 1"
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument(
        "--weights",
        choices=("plain", "fp8", "int4"),
        default="plain",
        help="the format of projections and experts",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: a GPU if there is one")
    arguments.add_shared(parser, "--json")


def _config(model: str, ranks: int) -> dict[str, Any]:
    from model_patches.dispatch.config import require_split
    from model_patches.tools.doctor import config as configs
    from model_patches.tools.doctor.findings import Findings

    config = configs.read(model, Findings())
    if reason := configs.why_not_served(config):
        raise CommandError(reason)
    if config.is_dense:
        raise CommandError(f"{model} is a dense model, and the cases take an MoE one's shapes")
    require_split(text := configs.text_entries(config, Findings()), ranks)
    return text


def run(args: argparse.Namespace) -> int:
    if not args.tokens:
        raise CommandError("--tokens is empty, so there is nothing to time")
    config = _config(args.model, args.tp)

    import torch

    from corex_ops.support import why_no_kernels
    from model_patches.tools.op_bench.cases import CASES, QUANTIZED_CASES, applies
    from model_patches.tools.op_bench.inputs import Inputs
    from model_patches.tools.op_bench.measure import Bench

    known = list(CASES if args.weights == "plain" else QUANTIZED_CASES)
    weights = "" if args.weights == "plain" else f" with {args.weights} weights"
    if unknown := [op for op in args.ops if op not in known]:
        raise CommandError(
            f"there is no op {', '.join(unknown)}{weights}; choose from {', '.join(known)}"
        )
    if args.device == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device is cuda, but torch finds no GPU")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if reason := why_no_kernels(device):
        raise CommandError(f"{reason}. `corex-ops doctor` says how to mend it")

    chosen = [op for op in known if op in (args.ops or known)]
    jobs = [(op, tokens) for op in chosen for tokens in args.tokens if applies(op, tokens)]
    if not jobs:
        raise CommandError(
            "a GDN prefill takes at least 2 tokens, a decode step at most 256, and drafts 16"
        )

    progress("Measuring the memory's speed")
    bench = Bench(Inputs(config, args.tp, device, getattr(torch, args.dtype), args.weights))
    cpu = f"CPU, threads: {torch.get_num_threads()}"
    report: dict[str, Any] = {
        **arguments.provenance(args),
        "model": args.model,
        "ranks": args.tp,
        "dtype": args.dtype,
        "weights": args.weights,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else cpu,
        "torch": str(torch.__version__),
        "bytes_per_second": bench.bytes_per_second,
    }
    report["results"] = results = bench.run(jobs, progress)
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return int(any(result["corex"]["us"] is None for result in results))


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
