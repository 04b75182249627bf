"""Times one engine's rows, so that a row that fails loses only itself."""

import fcntl
import json
import os
import pkgutil
import tempfile
import traceback
from typing import Any

from model_patches.tools.cli.arguments import progress
from model_patches.tools.compare import workloads
from model_patches.tools.compare.engine import UnsupportedError
from model_patches.tools.compare.process import Call, EngineError, run_side
from model_patches.tools.doctor.findings import first_line


class Runner:
    """In the engine's process. Each result goes to the journal at once, to outlive a crash."""

    def __init__(self, model: str, job: dict[str, Any]) -> None:
        engine_class = pkgutil.resolve_name(job["engine"])
        if job["lock"]:  # After the imports, and until the process has gone with its memory.
            fcntl.flock(os.open(job["lock"], os.O_CREAT | os.O_WRONLY, 0o666), fcntl.LOCK_EX)
        self._engine, self._journal = engine_class(model, job["options"]), job["journal"]

    def attempt(self, name: str, method: str, arguments: dict[str, Any]) -> None:
        try:
            if workload := getattr(workloads, method, None):
                result = workload(self._engine, **arguments)
            else:
                result = getattr(self._engine, method)(**arguments)
        except UnsupportedError as reason:
            result = {"skipped": str(reason)}
        except Exception as error:
            result = {"error": first_line(error), "traceback": traceback.format_exc()}
        with open(self._journal, "a") as journal:
            print(json.dumps([name, result]), file=journal)
        self._engine.cancel()
        if isinstance(result, dict) and "error" in result:
            workloads.prefill(self._engine, 16)  # A broken engine ends here, and is started anew.


def run_calls(
    calls: dict[str, Call], results: dict[str, Any], folder: str, job: dict[str, Any], **how: Any
) -> str:
    """Fills `results` as they come, and returns the log. Raises if the engine does not start."""
    with tempfile.NamedTemporaryFile("r", prefix="corex-ops-") as journal:

        def collect(_: object = None) -> None:
            for name, result in map(json.loads, journal.readlines()):
                results[name] = result
                if isinstance(result, dict) and result.keys() & {"ms", "error", "skipped"}:
                    what = result.get("traceback") or json.dumps(result)
                    progress(f"  {job['side']}: {name}: {what}")

        while left := [name for name in calls if name not in results]:
            # An idle first call tells an engine that does not start from a row that kills it.
            todo: dict[str, Call] = {"cache_tokens": ("cache_tokens", {})}
            todo |= {name: calls[name] for name in left}
            attempts = [
                ("attempt", {"name": name, "method": method, "arguments": arguments})
                for name, (method, arguments) in todo.items()
            ]
            results.pop("cache_tokens", None)
            options = job | {"journal": journal.name}
            how |= {"engine": f"{__name__}:Runner", "on_call_done": collect}
            try:
                return run_side(job["side"], folder, options, attempts, **how).log
            except EngineError as error:
                collect()
                if "cache_tokens" not in results:
                    raise
                progress(str(error))
                done = [results[name] for name in left if name in results]
                was_noted = done and isinstance(done[-1], dict) and "error" in done[-1]
                if not was_noted and len(done) < len(left):
                    results[left[len(done)]] = {"error": error.cause}
    return ""
