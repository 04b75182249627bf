"""`corex-ops bench ops --sweep`: projections and MoE blocks beside vLLM's best kernel."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import product
from typing import Any

from model_patches.tools.cli import sweep_report
from model_patches.tools.errors import CommandError
from model_patches.tools.op_bench import rivals

_SECONDS_BETWEEN_SAVES = 1


def chosen(what: str, given: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """By default all."""
    if unknown := [name for name in given or () if name not in known]:
        raise CommandError(
            f"there is no {what} {', '.join(unknown)}; choose from {', '.join(known)}"
        )
    return [name for name in known if name in (given or known)]


def run(
    args: argparse.Namespace, configs: dict[tuple[str, int], Any], device: Any, head: Any
) -> int:
    """`configs` has the text config for each model and number of ranks."""
    import torch

    from model_patches.tools.op_bench.jobs import Job
    from model_patches.tools.op_bench.sweep import sweep

    formats = chosen("format", args.weights, rivals.FORMATS)
    kernels = chosen("kernel", args.kernels, (rivals.OURS, *rivals.BACKENDS))
    jobs = [
        Job(model, weights, ranks, job, config)
        for ((model, ranks), config), weights in product(configs.items(), formats)
        for job in chosen("job", args.ops, rivals.JOBS)
        if job != ("mlp" if "num_experts" in config else "moe")
    ]
    runs = [
        (job, k)
        for job in jobs
        for k in kernels
        if rivals.takes(k, job.job, job.weights, device.type)
    ]
    if not runs:
        raise CommandError("none of these kernels takes any of these jobs on this device")

    cells, has_failed = sweep_report.Cells(head, args.report), False
    cells.save()  # A file that cannot be written stops the run before any time is spent.
    saved = time.monotonic()
    try:
        with redirect_stdout(sys.stderr):  # vLLM logs there
            for job, kernel, tokens, timing in sweep(
                runs, args.tokens, device, getattr(torch, args.dtype)
            ):
                cells.add((*job[:4], tokens), kernel, timing)
                has_failed |= kernel == rivals.OURS and "us" not in timing
                if time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
                    cells.save()
                    saved = time.monotonic()
    finally:
        report = cells.save()
        print(json.dumps(report, indent=2) if args.json else sweep_report.text(report), flush=True)
    return int(has_failed)
