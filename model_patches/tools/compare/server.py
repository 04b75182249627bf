"""`vllm serve` on the loopback address."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

from model_patches.tools.compare.child import child
from model_patches.tools.compare.process import QUIET_VLLM, EngineError, failure

_HOST = "127.0.0.1"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_METRIC = re.compile(r"^vllm:(\w+)(?:\{.*\})? (\S+)$", re.MULTILINE)


def _chunks(response: HTTPResponse) -> Iterator[Any]:
    for line in response:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            return
        # The status went out with the headers, so a later failure arrives as a chunk.
        if "error" in (chunk := json.loads(data)):
            raise EngineError(f"the server failed while streaming: {chunk['error']}")
        yield chunk
    raise EngineError("the server's stream broke off")


class Server(NamedTuple):
    url: str
    log_file: Path
    pid: int
    timeout: float | None = None  # the seconds of silence after which a request fails

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def _open(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            return _NO_PROXY.open(request, timeout=self.timeout)
        except urllib.error.HTTPError as error:
            raise EngineError(f"the server refused {path}: {error.read().decode()}") from error

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._open(path, body) as response:
            return json.load(response)

    @contextmanager
    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Iterator[Any]]:
        """The reply's chunks as they arrive. Leaving the block early drops the connection."""
        with self._open(path, body | {"stream": True}) as response:
            yield _chunks(response)

    def metrics(self) -> dict[str, float]:
        """Each of vLLM's metrics, without the prefix and summed over its labels."""
        totals: dict[str, float] = {}
        with self._open("/metrics") as response:
            for name, value in _METRIC.findall(response.read().decode()):
                totals[name] = totals.get(name, 0.0) + float(value)
        return totals

    def is_ready(self) -> bool:
        with suppress(OSError), _NO_PROXY.open(f"{self.url}/health", timeout=5):
            return True
        return False


def free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launched(
    model: str | Path, arguments: Sequence[str], environment: Mapping[str, str] | None
) -> Iterator[tuple[Server, subprocess.Popen[bytes]]]:
    """It may not answer yet. It is stopped with all its workers afterwards."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--host", _HOST, "--port", str(port), *arguments]
    variables = {**os.environ, **QUIET_VLLM, **(environment or {})}
    with (
        tempfile.NamedTemporaryFile(prefix="corex-ops-", suffix=".log") as log,
        child(command, variables, stdout=log) as process,
    ):
        yield Server(f"http://{_HOST}:{port}", Path(log.name), process.pid), process


@contextmanager
def serve(
    model: str | Path, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Waits until the server answers."""
    with launched(model, arguments, environment) as (server, process):
        while not server.is_ready():
            if process.poll() is not None:
                raise failure("vllm serve", process.returncode, server.log())
            time.sleep(0.5)
        yield server
