"""Times one engine's rows, so that a row that fails loses only itself."""

import fcntl
import json
import os
import pkgutil
import traceback
from typing import Any

from model_patches.tools.compare import workloads
from model_patches.tools.compare.engine import UnsupportedError
from model_patches.tools.compare.process import Call, EngineError, run_side
from model_patches.tools.errors import first_line, progress


class Runner:
    """In the engine's process."""

    def __init__(self, model: str, job: dict[str, Any]) -> None:
        engine_class = pkgutil.resolve_name(job["engine"])
        if job["lock"]:  # After the imports, and until the process has gone with its memory.
            fcntl.flock(os.open(job["lock"], os.O_CREAT | os.O_WRONLY, 0o666), fcntl.LOCK_EX)
        self._engine, self._has_failed = engine_class(model, job["options"]), False

    def attempt(self, name: str, method: str, arguments: dict[str, Any]) -> tuple[str, Any]:
        if self._has_failed:
            self._engine.cancel()
            workloads.prefill(self._engine, 16)  # A broken engine ends here, and is started anew.
        self._has_failed = False
        try:
            self._engine.cancel()
            if workload := getattr(workloads, method, None):
                return name, workload(self._engine, **arguments)
            return name, getattr(self._engine, method)(**arguments)
        except UnsupportedError as reason:
            return name, {"skipped": str(reason)}
        except Exception as error:
            self._has_failed = True
            return name, {"error": first_line(error), "traceback": traceback.format_exc()}


def run_calls(
    calls: dict[str, Call], results: dict[str, Any], folder: str, job: dict[str, Any], **how: Any
) -> str:
    """Fills `results` as they come, and returns the log. Raises if the engine does not start."""

    def collect(named: tuple[str, Any]) -> None:
        name, result = named
        results[name] = result
        if isinstance(result, dict) and result.keys() & {"ms", "error", "skipped"}:
            progress(f"  {job['side']}: {name}: {result.get('traceback') or json.dumps(result)}")

    how |= {"engine": f"{__name__}:Runner", "on_result": collect}
    while left := [name for name in calls if name not in results]:
        # An idle first call tells an engine that does not start from a row that kills it.
        todo: dict[str, Call] = {"cache_tokens": ("cache_tokens", {})} | {n: calls[n] for n in left}
        attempts = [
            ("attempt", {"name": name, "method": method, "arguments": arguments})
            for name, (method, arguments) in todo.items()
        ]
        results.pop("cache_tokens", None)
        try:
            return run_side(job["side"], folder, job, attempts, **how).log
        except EngineError as error:
            if "cache_tokens" not in results:
                raise
            progress(str(error))
            done = [results[name] for name in left if name in results]
            if not (done and isinstance(done[-1], dict) and "error" in done[-1]):
                results[left[len(done)]] = {"error": error.cause}
    return ""
