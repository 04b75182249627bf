"""`corex-ops verify`: the plugin's log-probabilities against stock vLLM's or transformers'."""

import argparse
import json
import math
import random
import statistics
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

from model_patches.tables import format_table
from model_patches.tools.cli import arguments
from model_patches.tools.compare.process import Call, plugin_report, run_side
from model_patches.tools.errors import CommandError, first_line, progress

_PROMPT, _NEW = 48, 32
_LONGEST = 8192  # A block of the cache has up to some 4,000 tokens.
_HIT, _SAMPLED = "prefix-cache hit", "sampled"
# Each takes another way through vLLM's sampler. Nothing but top_k changes the first's order.
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 2.0, "top_k": 20, "seed": 1},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 0.7, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1, "seed": 2},
]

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_shared(parser)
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
    parser.add_argument(
        "--transformers-on", choices=("cpu", "cuda"), help="default: a GPU, if there is one"
    )
    parser.add_argument("--batches", type=arguments.counts, default=[1, 4], help="default: 1,4")
    parser.add_argument(
        "--tokens", type=arguments.positive, default=128, help="to decode at each batch size"
    )


class _Text:
    """Runs of tokens from a built-in text, the same in every call of the command."""

    def __init__(self, folder: str) -> None:
        import transformers

        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # A damaged file raises whatever its parser does.
            problem = f"cannot load the tokenizer of {folder}: {first_line(error)}"
            raise CommandError(problem) from error
        self._chance, self._folder = random.Random(0), folder

    def whole(self) -> list[int]:
        ids = self._tokenizer.encode(" ".join(self._chance.sample(_SENTENCES, len(_SENTENCES))))
        if len(ids) < _PROMPT + _NEW:
            raise CommandError(f"{self._folder} has no working tokenizer")
        return ids

    def sequences(self, count: int) -> list[list[int]]:
        texts = (self.whole() for _ in range(count))
        starts = ((ids, self._chance.randrange(len(ids) - _PROMPT - _NEW + 1)) for ids in texts)
        return [ids[first : first + _PROMPT + _NEW] for ids, first in starts]


def _scoring(sequences: list[list[int]]) -> Call:
    return "score", {"sequences": sequences, "new": _NEW}


def _serving_calls(text: _Text, count: int) -> dict[str, Call]:
    """Their results name the sequences that they scored."""
    hit = {"text": text.whole(), "endings": text.sequences(count), "new": _NEW}
    options = list(islice(cycle(_SAMPLING), max(count, len(_SAMPLING))))
    prompts = [sequence[:_PROMPT] for sequence in text.sequences(len(options))]
    sampling = {"prompts": prompts, "options": options, "new": _NEW}
    return {_HIT: ("score_after_hit", hit), _SAMPLED: ("sample", sampling)}


def _gaps(row: list[float], true_row: list[float]) -> list[float]:
    gaps = [abs(a - b) for a, b in zip(row, true_row[-len(row) :], strict=True)]
    return [math.inf if math.isnan(gap) else gap for gap in gaps]


def errors_by_phase(
    scores: list[Any], truth: list[Any], later_phases: Sequence[str] = ()
) -> dict[str, dict[str, float]]:
    """The mean and largest absolute error of the prefill, and of decoding at each batch size.

    The last batches are one for each of `later_phases`, of which only the new tokens count.
    """
    errors: dict[str, list[float]] = {"prefill": []}
    phases = [*[None] * (len(scores) - len(later_phases)), *later_phases]
    for phase, batch, true_batch in zip(phases, scores, truth, strict=True):
        for gaps in map(_gaps, batch, true_batch):
            if phase:
                errors.setdefault(phase, []).extend(gaps[-_NEW:])
                continue
            # The first new token comes from the prompt's last position.
            errors["prefill"] += gaps[:_PROMPT]
            errors.setdefault(f"decode, batch {len(batch)}", []).extend(gaps[_PROMPT:])
    return {
        phase: {"tokens": len(gaps), "mean": statistics.fmean(gaps), "max": max(gaps)}
        for phase, gaps in errors.items()
    }


def serving_faults(served: dict[str, Any]) -> list[str]:
    """What log-probabilities do not show."""
    faults = []
    if served[_HIT].get("cached") == 0:
        faults.append("a repeated prefix missed the cache")
    ranks = served[_SAMPLED]["ranks"]
    # A rank counts every token that ties with it, which half precision makes common.
    if max(max(row) for row in ranks[:: len(_SAMPLING)]) > 2 * _SAMPLING[0]["top_k"]:
        faults.append("a sampled token lies outside its top_k")
    return faults


def run(args: argparse.Namespace) -> int:
    if not args.batches:
        raise CommandError("--batches is empty; expected such as 1,4")
    required = arguments.require_our_layers()
    against = args.against or ("stock" if arguments.has_gpu() else "transformers")
    with arguments.model_folder(args.model, args.layers) as folder:
        config, text = arguments.read_config(folder), _Text(folder)
        saved = config.get_text_config().dtype or config.dtype or "bfloat16"
        dtype = str(saved).removeprefix("torch.") if args.dtype == "auto" else args.dtype
        calls = [
            _scoring(text.sequences(batch))
            for batch in args.batches
            for _ in range(math.ceil(args.tokens / (batch * _NEW)))
        ]
        serving = _serving_calls(text, math.ceil(args.tokens / _NEW))
        largest = max(args.batches)
        longest = min(_LONGEST, config.get_text_config().max_position_embeddings)
        options = {"dtype": dtype, "enable_trace_replay": True, "max_model_len": longest}
        options |= {"max_num_seqs": largest, "max_num_batched_tokens": max(2048, largest * _PROMPT)}
        options |= args.engine_args

        progress("Scoring with plugin")
        every_call = [*calls, *serving.values(), ("paths_taken", {})]
        (*results, taken), log = run_side(
            "plugin", folder, options, every_call, environment=required
        )
        ops = arguments.ops_that_ran(taken)
        served = dict(zip(serving, results[len(calls) :], strict=True))
        ran = {phase: result for phase, result in served.items() if "scores" in result}
        ours = results[: len(calls)] + [result["scores"] for result in ran.values()]
        calls += [_scoring(result["sequences"]) for result in ran.values()]

        def score(side: str) -> list[Any]:
            progress(f"Scoring with {side}")
            if side == "transformers":
                exact = "float32" if against == "both" else dtype
                own = {"dtype": exact, "device": args.transformers_on}
                return run_side(side, folder, own, calls).results
            # Without a cache, a fault that both sides have after a hit cannot cancel out.
            return run_side(side, folder, options | {"enable_prefix_caching": False}, calls).results

        truth = score("stock" if against == "stock" else "transformers")
        phases = errors_by_phase(ours, truth, list(ran))
        metric, tolerance = _LIMITS[dtype]
        if against == "both":
            metric, tolerance = "ratio", _RATIO_LIMIT
            for phase, stock in errors_by_phase(score("stock"), truth, list(ran)).items():
                phases[phase]["stock mean"] = stock["mean"]
                phases[phase]["ratio"] = phases[phase]["mean"] / max(stock["mean"], 1e-12)

    tolerance = tolerance if args.tolerance is None else args.tolerance
    faults = serving_faults(served)
    if any(not phase[metric] <= tolerance for phase in phases.values()):
        faults.insert(0, f"not every {metric} is at most {tolerance:g}")
    report = {
        **arguments.provenance(args),
        "model": args.model,
        "dtype": dtype,
        "against": against,
        "ops": ops,
        "phases": phases,
        "skipped": {
            phase: result["skipped"] for phase, result in served.items() if phase not in ran
        },
        "metric": metric,
        "tolerance": tolerance,
        "faults": faults,
        "passed": not faults,
    }
    print(json.dumps(report, indent=2) if args.json else _text(report, log))
    return 0 if report["passed"] else 1


def table(report: dict[str, Any]) -> list[list[str]]:
    rows = [["phase", *report["phases"]["prefill"]]]
    for phase, values in report["phases"].items():
        rows.append([phase, *(f"{v:{'d' if type(v) is int else '.3g'}}" for v in values.values())])
    return rows


def _text(report: dict[str, Any], log: str) -> str:
    against = "transformers in float32" if report["against"] == "both" else report["against"]
    passed = f"PASS: every {report['metric']} is at most {report['tolerance']:g}"
    return "\n".join(
        [
            plugin_report(log),
            f"\nOps that ran: {', '.join(report['ops'])}",
            f"\nError of the log-probabilities in {report['dtype']}, against {against}:",
            format_table(table(report)),
            *(f"  {phase} was not checked: {why}" for phase, why in report["skipped"].items()),
            f"\nFAIL: {'; '.join(report['faults'])}" if report["faults"] else f"\n{passed}",
        ]
    )
