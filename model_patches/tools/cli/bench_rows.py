"""The rows of `bench model`: how they are written, what they are called, and what they need."""

import argparse
import re
from typing import Any, NamedTuple

from model_patches.tools.compare import workloads
from model_patches.tools.compare.process import Call

SYNTAX = (
    "decode=BATCH[,context=TOKENS], prefill=TOKENS, turn=CONTEXT[,clients=N] or "
    "traffic=CLIENTS, then perhaps ,sampled and ,structured"
)
_ROW = r"(decode|prefill|turn|traffic)=([1-9]\d*)((?:,sampled|,structured|,\w+=[1-9]\d*)*)"
_OWN_OPTIONS = {"decode": "context", "turn": "clients"}
_KINDS = {  # what each workload calls a row's size, and the row's title
    "decode": ("batch", "decode, batch {}"),
    "prefill": ("tokens", "prefill {}"),
    "turn": ("context", "turn after {}"),
    "traffic": ("clients", "traffic, {} clients"),
}
_SHORT_PROMPT = 16
_GRAPH_SIZES = [16, 128, 256, 512, 768, 1024, 1152, 1536, 2048, 2304, 2560]


class Row(NamedTuple):
    kind: str
    size: int
    context: int | None = None
    style: tuple[str, ...] = ()
    clients: int | None = None

    @property
    def title(self) -> str:
        head = _KINDS[self.kind][1].format(self.size)
        after = [f"after {self.context}"] if self.context else []
        after += [f"{self.clients} clients"] if self.clients else []
        return ", ".join([head, *after, *self.style])

    def call(self, steps: int) -> Call:
        sizes = {_KINDS[self.kind][0]: self.size}
        sizes |= {"context": self.prompt, "steps": steps} if self.kind == "decode" else {}
        sizes |= {"clients": self.clients} if self.clients else {}
        return self.kind, sizes | dict.fromkeys(self.style, True)

    @property
    def prompt(self) -> int:
        return self.context or _SHORT_PROMPT

    @property
    def sequences(self) -> int:
        return self.size if self.kind in ("decode", "traffic") else self.clients or 1

    def longest(self, steps: int) -> int:
        turns = workloads.REPEATS * (workloads.TURN_PROMPT + workloads.TURN_ANSWER)
        return {
            "decode": self.prompt + workloads.decode_tokens(steps),
            "prefill": self.size,
            "turn": self.size + turns,
            "traffic": workloads.TRAFFIC_PROMPTS[1] + workloads.TRAFFIC_ANSWERS[1],
        }[self.kind]


def row(text: str) -> Row:
    found = re.fullmatch(_ROW, text)
    options = {name: int(value) for name, value in re.findall(r",(\w+)=(\d+)", text)}
    if not found or options.keys() - {_OWN_OPTIONS.get(found[1])}:
        raise argparse.ArgumentTypeError(f"expected {SYNTAX}; not {text!r}")
    style = tuple(word for word in ("sampled", "structured") if word in found[3])
    return Row(found[1], int(found[2]), options.get("context"), style, options.get("clients"))


def chosen_rows(args: argparse.Namespace, gpu: bool) -> list[Row]:
    batches, prompts = ([1, 4, 16, 64], [512, 2048, 8192]) if gpu else ([1, 4], [512])
    usual = "decode=1,sampled"
    if gpu:
        usual += " decode=1,sampled,structured decode=1,sampled,context=65536"
        usual += " turn=65536,sampled traffic=16,sampled"
    if args.rows:
        batches, prompts = [], []
    is_narrowed = args.batches is not None or args.prompts is not None
    return [
        *(Row("decode", n) for n in (batches if args.batches is None else args.batches)),
        *(Row("decode", 1, n) for n in args.contexts),
        *(Row("prefill", n) for n in (prompts if args.prompts is None else args.prompts)),
        *(args.rows or ([] if is_narrowed else map(row, usual.split()))),
    ]


def engine_options(rows: list[Row], steps: int, gpu: bool) -> dict[str, Any]:
    prompts = [row.size for row in rows if row.kind == "prefill"]
    options: dict[str, Any] = {
        "max_model_len": max(row.longest(steps) for row in rows) + 256,
        "max_num_seqs": max(row.sequences for row in rows),
        "max_num_batched_tokens": max([8192 if gpu else 2048, *prompts]),
    }
    if gpu:
        options["gpu_memory_utilization"] = 0.95
        # Stock at its best: without a graph its short prefill is bound by the host.
        options["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": _GRAPH_SIZES}
    return options
