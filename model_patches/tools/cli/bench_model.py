"""`corex-ops bench model`: the plugin and its baseline, one after the other on the same device."""

import argparse
import json
import os
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from model_patches.tables import format_table
from model_patches.tools.cli import arguments
from model_patches.tools.cli.arguments import CommandError, counts, progress
from model_patches.tools.compare.engine import DECODE_PROMPT
from model_patches.tools.compare.process import Call, plugin_report, run_side


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("model", help="time the plugin beside stock vLLM or transformers")
    arguments.add_model_arguments(parser)
    parser.add_argument(
        "--against",
        choices=("stock", "transformers"),
        help="default: stock with a GPU; without one, stock has no kernels, so transformers",
    )
    parser.add_argument(
        "--baseline-python",
        metavar="PYTHON",
        help="runs the baseline in another environment, such as one with a CPU build of vLLM",
    )
    parser.add_argument("--batches", type=counts, help="default: 1,4,16,64 with a GPU, else 1,4")
    parser.add_argument(
        "--prompts", type=counts, help="default: 512,2048,8192 with a GPU, else 512"
    )
    parser.add_argument(
        "--contexts", type=counts, default=[], help="also decode after prompts of these lengths"
    )
    parser.add_argument(
        "--steps", type=arguments.positive, help="to time; default: 128 with a GPU, else 16"
    )
    parser.set_defaults(run=run)


def engine_options(
    batches: list[int], prompts: list[int], steps: int, gpu: bool, contexts: Sequence[int] = ()
) -> dict[str, Any]:
    longest = max([*prompts, *contexts, steps + max(batches, default=0)])
    options: dict[str, Any] = {
        "max_model_len": max([longest, *(tokens + steps for tokens in contexts)]) + 256,
        "max_num_seqs": max(batches, default=1),
        "max_num_batched_tokens": max(longest, 2048),
    }
    if gpu:
        options["gpu_memory_utilization"] = 0.95
        # Stock at its best: without a graph its short prefill is bound by the host.
        sizes = [16, 256, 512, 2048]
        options["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": sizes}
    return options


def _device_name(gpu: bool) -> str:
    import torch

    return torch.cuda.get_device_name() if gpu else f"CPU, {len(os.sched_getaffinity(0))} cores"


def _memory_speed(gpu: bool) -> float:
    import torch

    from model_patches.tools.op_bench.timer import Timer

    return Timer(torch.device("cuda" if gpu else "cpu")).bytes_per_second()


def _from_logs(pattern: str, **logs: str) -> dict[str, float | None]:
    """A figure that vLLM gives only in its log, for each side."""
    found = {side: re.search(pattern, log) for side, log in logs.items()}
    return {side: float(match[1]) if match else None for side, match in found.items()}


def run(args: argparse.Namespace) -> int:
    gpu = arguments.has_gpu()
    against = args.against or ("stock" if gpu else "transformers")
    batches = ([1, 4, 16, 64] if gpu else [1, 4]) if args.batches is None else args.batches
    prompts = ([512, 2048, 8192] if gpu else [512]) if args.prompts is None else args.prompts
    steps = args.steps or (128 if gpu else 16)
    decodes = {f"decode, batch {n}": (n, DECODE_PROMPT) for n in batches}
    decodes |= {f"decode, batch 1, after {n}": (1, n) for n in args.contexts}
    cases: dict[str, Call] = {
        **{
            name: ("decode_ms", {"batch": batch, "steps": steps, "prompt": prompt})
            for name, (batch, prompt) in decodes.items()
        },
        **{f"prefill {n}": ("prefill_ms", {"tokens": n}) for n in prompts},
    }
    if not cases:
        raise CommandError("--batches and --prompts are both empty, so there is nothing to time")
    if args.baseline_python and not shutil.which(args.baseline_python):
        raise CommandError(f"--baseline-python is {args.baseline_python}, which is no program")
    names, timed = list(cases), list(cases.values())
    required = arguments.require_our_layers()

    # vLLM draws random weights by itself, in no time and with no file.
    no_file = against == "stock" and arguments.is_size(args.model)
    options = engine_options(batches, prompts, steps, gpu, args.contexts) | {"dtype": args.dtype}
    options |= {"load_format": "dummy"} if no_file else {}
    with arguments.model_folder(args.model, args.layers, weights=not no_file) as folder:
        # The prompts are token ids, but vLLM's image processor does not start without a tokenizer.
        options["skip_tokenizer_init"] = not hasattr(arguments.read_config(folder), "vision_config")

        def measure(side: str, extra: list[Call]) -> Any:
            def done(index: int) -> None:
                if index < len(names):
                    progress(f"  {side}: timed {names[index]} ({index + 1} of {len(names)})")

            progress(f"Starting {side}")
            python, variables = (None, required) if side == "plugin" else (args.baseline_python, {})
            job = side, folder, options | args.engine_args, timed + extra
            return run_side(*job, environment=variables, on_call_done=done, python=python)

        cache: list[Call] = [("cache_tokens", {})]
        loads: list[Call] = [
            ("step_load", {"batch": batch, "keys": prompt + steps // 2})
            for batch, prompt in decodes.values()
        ]
        plugin = measure("plugin", [*cache, *loads, ("paths_taken", {})])
        arguments.ops_that_ran(plugin.results.pop())
        baseline, baseline_log = measure(against, cache if against == "stock" else [])

    speed = _memory_speed(gpu)
    found = dict(zip(decodes, plugin.results[len(names) + 1 :], strict=True))
    experts = {name: load["distinct_experts"] for name, load in found.items()}
    floors = {name: load["bytes"] and load["bytes"] / speed * 1e3 for name, load in found.items()}
    logs = {"plugin": plugin.log, "baseline": baseline_log}
    report = {
        "model": args.model,
        "layers": args.layers,
        "random_weights": arguments.is_size(args.model),
        "device": _device_name(gpu),
        "versions": {name: version(name) for name in ("corex-ops", "vllm", "torch")},
        "flashinfer": find_spec("flashinfer") is not None,
        "against": against,
        "bytes_per_second": speed,
        "cases": [
            {
                "case": name,
                "plugin_ms": ours,
                "baseline_ms": theirs,
                "speedup": theirs / ours,
                "floor_ms": floors.get(name),
                "distinct_experts": experts.get(name),
            }
            for name, ours, theirs in zip(names, plugin.results, baseline, strict=False)
        ],
        "cache_tokens": {
            "plugin": plugin.results[len(names)],
            "baseline": baseline[-1] if against == "stock" else None,
        },
        # vLLM's own figure, which leaves out imports and loading.
        "init_engine_seconds": _from_logs(r"init engine \(.*?\) took ([\d.]+) s", **logs),
        "weights_gib": _from_logs(r"Model loading took ([\d.]+) GiB", **logs),
    }
    progress(plugin_report(plugin.log))
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return 0


def _text(report: dict[str, Any]) -> str:
    rows = [
        ["", "plugin, ms", f"{report['against']}, ms", "speed-up", "experts a layer", "floor, ms"]
    ]
    for case in report["cases"]:
        times = [f"{case[side]:.2f}" for side in ("plugin_ms", "baseline_ms")]
        experts = f"{case['distinct_experts']:.1f}" if case["distinct_experts"] else ""
        floor = f"{case['floor_ms']:.2f}" if case["floor_ms"] else ""
        rows.append([case["case"], *times, f"{case['speedup']:.2f}x", experts, floor])
    weights = " with random weights" if report["random_weights"] else ""
    lines = [f"\n{report['model']}{weights}, on {report['device']}:", format_table(rows)]
    if (cache := report["cache_tokens"])["baseline"]:
        share = cache["plugin"] / cache["baseline"]
        lines.append(f"KV cache: {cache['plugin']} tokens, {share:.1%} of stock's")
    if all((weights_gib := report["weights_gib"]).values()):
        lines.append("weights: {plugin:.2f} GiB, and stock's {baseline:.2f}".format(**weights_gib))
    if all((start := report["init_engine_seconds"]).values()):
        lines.append("init engine: {plugin:.1f} s, and stock's {baseline:.1f} s".format(**start))
    return "\n".join(lines)
