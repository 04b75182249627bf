"""Gives each engine a process of its own: vLLM picks its model once, and keeps its memory."""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from model_patches.tools.compare.child import child, exit_on_signals
from model_patches.tools.errors import CommandError

# Without these vLLM reports usage, probes cloud metadata and looks up its own address outside.
QUIET_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_VLLM_ENGINE = "model_patches.tools.compare.vllm_engine:VllmEngine"
# Our invariant mode is held against stock's ordinary one, which is its quickest.
_STOCK = {"VLLM_USE_COREX": "0", "VLLM_COREX_REQUIRED": "0", "VLLM_BATCH_INVARIANT": "0"}
SIDES = {
    "plugin": (_VLLM_ENGINE, {"VLLM_USE_COREX": "1"}),
    "stock": (_VLLM_ENGINE, _STOCK),
    "command line": ("model_patches.tools.doctor.command_line:CommandLine", {}),
    "transformers": ("model_patches.tools.compare.transformers_engine:TransformersEngine", {}),
}
_DONE = "corex-ops finished a call"
# A refusal says all there is to say. Pydantic wraps those of a config.
_REFUSAL = re.compile(
    r"(?:(?:Checkpoint|Config|Fallback|Invariance|NotAccelerated)Error:|Value error,) "
    r"(.*?)(?: \[type=value_error.*)?$",
    re.MULTILINE,
)

Call = tuple[str, dict[str, Any]]  # a method of the engine, and its arguments


class EngineError(CommandError):
    """An engine failed. `cause` is one line, where the message may end with its last output."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or message


def failure(what: str, status: int, log: str) -> EngineError:
    if refusal := _REFUSAL.search(log):
        return EngineError(f"{what} stopped: {refusal[1]}", refusal[1])
    lines = log.splitlines()
    errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception): ", line)]
    ending = "\n".join(lines[-100:])
    summary = f"{what} failed with exit status {status}"
    return EngineError(f"{summary}:\n{ending}", errors[-1] if errors else summary)


class Outcome(NamedTuple):
    results: list[Any]
    log: str


def run_side(
    side: str,
    model: str | Path,
    options: Mapping[str, Any],
    calls: Sequence[Call],
    *,
    environment: Mapping[str, str] | None = None,
    engine: str | None = None,
    on_result: Callable[[Any], None] = lambda _: None,
    python: str | None = None,
) -> Outcome:
    """Starts `side`'s engine, or the class named by `engine`, and makes the calls in order.

    `on_result` gets each result as it comes, also of an engine that fails later.
    """
    default_engine, variables = SIDES[side]
    # With the engine in the caller's process, all requests of a batch start in the same step.
    variables = {**os.environ, **QUIET_VLLM, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **variables}
    lines, results = [], []
    with tempfile.NamedTemporaryFile("w+", prefix="corex-ops-") as journal:
        job = engine or default_engine, str(model), options, calls
        print(json.dumps(job), file=journal, flush=True)
        command = [python or sys.executable, "-u", "-m", __name__, journal.name]
        how: dict[str, Any] = {"stdout": subprocess.PIPE, "text": True, "errors": "replace"}
        with child(command, {**variables, **(environment or {})}, **how) as process:
            for line in process.stdout or ():
                lines.append(line)
                if _DONE in line:
                    results.append(json.loads(journal.readline()))
                    on_result(results[-1])
            process.wait()
    if len(results) < len(calls) or (not calls and process.returncode):
        raise failure(side, process.returncode, "".join(lines))
    return Outcome(results, "".join(lines))


def plugin_report(log: str) -> str:
    """The plugin's own lines of a vLLM log, the path table among them, each once."""
    lines: dict[str, None] = {}
    in_table = False
    for line in log.splitlines():
        # vLLM starts each line of a message with the process, the time and "[file.py:line] ".
        head, found, message = line.partition(".py:")
        message = message.partition("] ")[2] if found and "[" in head else ""
        in_table = " paths on " in message or (in_table and message.startswith("  "))
        if in_table or message.startswith("corex-ops"):
            lines[message] = None
    return "\n".join(lines)


def _serve(journal: str) -> None:
    """The journal's first line is the job, and each call adds one."""
    engine_name, model, options, calls = json.loads(Path(journal).read_text())
    engine = pkgutil.resolve_name(engine_name)(model, options)
    for method, arguments in calls:
        with open(journal, "a") as file:
            print(json.dumps(getattr(engine, method)(**arguments)), file=file)
        print(_DONE)


if __name__ == "__main__":
    exit_on_signals()
    _serve(*sys.argv[1:])
