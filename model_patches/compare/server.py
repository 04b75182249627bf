"""`vllm serve` on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from model_patches.compare.process import QUIET_VLLM, EngineError

_HOST = "127.0.0.1"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    url: str
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with _NO_PROXY.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise EngineError(f"the server refused {path}: {error.read().decode()}") from error

    def is_ready(self) -> bool:
        with suppress(OSError), _NO_PROXY.open(f"{self.url}/health", timeout=5):
            return True
        return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def serve(
    model: str | Path, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Waits until the server answers, and stops it with all its workers afterwards."""
    port = _free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    with tempfile.NamedTemporaryFile(prefix="corex-ops-", suffix=".log") as log:
        server = Server(f"http://{_HOST}:{port}", Path(log.name))
        process = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port), *arguments],
            env={**os.environ, **QUIET_VLLM, **(environment or {})},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    ending = "\n".join(server.log().splitlines()[-100:])
                    raise EngineError(f"vllm serve exited with {process.returncode}:\n{ending}")
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
