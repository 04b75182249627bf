"""`corex-ops verify`: the plugin's log-probabilities against stock vLLM's or transformers'."""

import argparse
import json
import math
import random
import statistics
from typing import Any

from model_patches.cli import arguments
from model_patches.cli.arguments import CommandError, progress
from model_patches.compare.process import Call, plugin_report, run_side
from model_patches.tables import format_table

_PROMPT, _NEW = 48, 32

# In half precision a near tie between two experts flips some tokens, so only the mean is stable.
_LIMITS = {"float32": ("max", 1e-4), "float16": ("mean", 0.1), "bfloat16": ("mean", 0.1)}
_RATIO_LIMIT = 1.25

_SENTENCES = (
    "The river rose through the night, and by morning the lower fields were under water.",
    "To reverse a list in place, swap its two ends and move both towards the middle.",
    "A triangle with sides 3, 4 and 5 has a right angle, because 9 + 16 = 25.",
    "She tuned the violin twice before the concert, but the hall was cold.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Bread needs only flour, water, salt and time; the rest is practice.",
    "Le train de nuit arrive à six heures, si la neige ne le retarde pas.",
    "春天来了，河边的柳树长出了新的叶子。",
    "Which planet has the shortest day? Jupiter turns once in about ten hours.",
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("verify", help="check the plugin's results on a checkpoint")
    arguments.add_model_arguments(parser)
    parser.add_argument(
        "--against",
        choices=("stock", "transformers", "both"),
        help="default: stock with a GPU, else transformers. With both, the plugin's error against "
        "transformers in float32 is compared with stock's",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="default: a largest error of 1e-4 in float32, a mean error of 0.1 in half precision, "
        f"and for both, {_RATIO_LIMIT} times stock's mean error",
    )
    parser.add_argument("--batches", type=arguments.counts, default=[1, 4], help="default: 1,4")
    parser.add_argument(
        "--tokens", type=arguments.positive, default=128, help="to decode at each batch size"
    )
    parser.set_defaults(run=run)


def _calls(folder: str, batches: list[int], tokens: int) -> list[Call]:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the tokenizer of {folder}: {error}") from error
    chance = random.Random(0)

    def sequence() -> list[int]:
        ids = tokenizer.encode(" ".join(chance.sample(_SENTENCES, len(_SENTENCES))))
        if len(ids) < _PROMPT + _NEW:
            raise CommandError(f"{folder} has no working tokenizer")
        first = chance.randrange(len(ids) - _PROMPT - _NEW + 1)
        return ids[first : first + _PROMPT + _NEW]

    return [
        ("score", {"sequences": [sequence() for _ in range(batch)], "new": _NEW})
        for batch in batches
        for _ in range(math.ceil(tokens / (batch * _NEW)))
    ]


def errors_by_phase(scores: list[Any], truth: list[Any]) -> dict[str, dict[str, float]]:
    """The mean and largest absolute error of the prefill, and of decoding at each batch size."""
    errors: dict[str, list[float]] = {"prefill": []}
    for batch, true_batch in zip(scores, truth, strict=False):
        for row, true_row in zip(batch, true_batch, strict=True):
            gaps = [abs(a - b) for a, b in zip(row, true_row, strict=True)]
            gaps = [math.inf if math.isnan(gap) else gap for gap in gaps]
            # The first new token comes from the prompt's last position.
            errors["prefill"] += gaps[:_PROMPT]
            errors.setdefault(f"decode, batch {len(batch)}", []).extend(gaps[_PROMPT:])
    return {
        phase: {"tokens": len(gaps), "mean": statistics.fmean(gaps), "max": max(gaps)}
        for phase, gaps in errors.items()
    }


def run(args: argparse.Namespace) -> int:
    if not args.batches:
        raise CommandError("--batches is empty; expected such as 1,4")
    against = args.against or ("stock" if arguments.has_gpu() else "transformers")
    with arguments.model_folder(args.model, args.layers) as folder:
        config = arguments.read_config(folder)
        saved = config.get_text_config().dtype or config.dtype or "bfloat16"
        dtype = str(saved).removeprefix("torch.") if args.dtype == "auto" else args.dtype
        calls = _calls(folder, args.batches, args.tokens)
        largest = max(args.batches)
        options = {"dtype": dtype, "enable_trace_replay": True, "max_model_len": 2048}
        options |= {"max_num_seqs": largest, "max_num_batched_tokens": max(2048, largest * _PROMPT)}

        def score(side: str) -> Any:
            progress(f"Scoring with {side}")
            if side == "transformers":
                exact = "float32" if against == "both" else dtype
                return run_side(side, folder, {"dtype": exact}, calls)
            return run_side(side, folder, options | args.engine_args, [*calls, ("paths_taken", {})])

        plugin = score("plugin")
        truth = score("stock" if against == "stock" else "transformers").results[: len(calls)]
        phases = errors_by_phase(plugin.results, truth)
        metric, tolerance = _LIMITS[dtype]
        if against == "both":
            metric, tolerance = "ratio", _RATIO_LIMIT
            for phase, stock in errors_by_phase(score("stock").results, truth).items():
                phases[phase]["stock mean"] = stock["mean"]
                phases[phase]["ratio"] = phases[phase]["mean"] / max(stock["mean"], 1e-12)

    tolerance = tolerance if args.tolerance is None else args.tolerance
    ran = {path for rank in plugin.results[-1] for _, path, _ in rank if path.startswith("corex.")}
    report = {
        "model": args.model,
        "dtype": dtype,
        "against": against,
        "ops": sorted(ran),
        "phases": phases,
        "metric": metric,
        "tolerance": tolerance,
        "passed": all(phase[metric] <= tolerance for phase in phases.values()),
    }
    print(json.dumps(report, indent=2) if args.json else _text(report, plugin.log))
    return 0 if report["passed"] else 1


def _text(report: dict[str, Any], log: str) -> str:
    rows = [["phase", *report["phases"]["prefill"]]]
    for phase, values in report["phases"].items():
        rows.append(
            [phase, *(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values.values())]
        )
    against = "transformers in float32" if report["against"] == "both" else report["against"]
    ops = ", ".join(report["ops"]) or "none, so this checks none of our kernels"
    verdict = "PASS: every" if report["passed"] else "FAIL: not every"
    return "\n".join(
        [
            plugin_report(log),
            f"\nOps that ran: {ops}",
            f"\nError of the log-probabilities in {report['dtype']}, against {against}:",
            format_table(rows),
            f"\n{verdict} {report['metric']} is at most {report['tolerance']:g}",
        ]
    )
