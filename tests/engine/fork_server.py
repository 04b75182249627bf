"""Forks the tests' engines from a process that has imported vLLM, which is most of their start.

An engine gets a new interpreter instead if it differs in a variable that those imports read.
The caller's child is a small proxy: it hands over its arguments, variables and streams, passes
on signals, and exits as the fork does.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from model_patches import flags
from model_patches.tools.compare.child import child

ROOT = str(Path(__file__).parents[2])
_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.models.qwen3_5",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe",
    "corex_ops",
)
# The interpreter and native code read these, where no read can be seen.
_ALSO_READ = ("PYTHON", "LD_", "OMP_", "CUDA_", "COREX_")
# A fork forgets the first. At import the second sets only defaults, of options that no test uses.
_HARMLESS = {"TMPDIR", "VLLM_SERVER_DEV_MODE"}
_READY = "ready "


def _comparable(name, value):
    if name == "PYTHONPATH":  # The server has ROOT in any case.
        return [entry for entry in (value or "").split(os.pathsep) if entry not in ("", ROOT)]
    return value


class ForkServer(ExitStack):
    """Starts at its first use, with `variables`."""

    def __init__(self, variables):
        super().__init__()
        self._variables, self._lock, self._state = variables, threading.Lock(), None

    def _started(self):
        with self._lock:
            if self._state is None:
                path = os.pathsep.join(filter(None, [ROOT, self._variables.get("PYTHONPATH")]))
                command = [sys.executable, "-u", "-m", __name__]
                variables = self._variables | {"PYTHONPATH": path}
                server = child(command, variables, stdout=subprocess.PIPE, text=True)
                lines, log = self.enter_context(server).stdout, ""
                while not (line := lines.readline()).startswith(_READY):
                    assert line, f"the fork server did not start:\n{log}"
                    log += line
                self._state = json.loads(line.removeprefix(_READY))
        return self._state

    def obstacles(self, variables):
        """The variables for which a fork would not behave as a new interpreter does."""
        _, read, before, after = self._started()
        names = {*read, *(name for name in (*variables, *before) if name.startswith(_ALSO_READ))}
        return {
            name
            for name in names - _HARMLESS
            if _comparable(name, variables.get(name))
            not in (_comparable(name, before.get(name)), _comparable(name, after.get(name)))
            and (name in variables or name in self._variables)
        }

    def command(self, command, variables):
        """One that does what `command` does, sooner if that is `python -m`."""
        python, *words = map(str, command)
        words = words[words[:1] == ["-u"] :]
        if python != sys.executable or words[:1] != ["-m"] or self.obstacles(variables):
            return command
        proxy = Path(__file__).with_name("fork_proxy.py")
        return [python, "-I", "-S", str(proxy), self._started()[0], *words[1:]]

    def child(self, command, variables, **options):
        return child(self.command(command, variables), variables, **options)


@contextmanager
def _variables_read():
    names, look_up = set(), type(os.environ).__getitem__

    def recording(environ, name):
        names.add(os.fsdecode(name))
        return look_up(environ, name)

    with mock.patch.object(type(os.environ), "__getitem__", recording):
        yield names


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _next_fork(listener):
    """Returns only in a fork, with the connection that asked for it."""
    parent = os.getppid()
    signal.signal(signal.SIGCHLD, _reap)
    while os.getppid() == parent:
        if select.select([listener], [], [], 1)[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    sys.exit()


def _watch(pid, connection):
    """Neither the fork nor its workers outlast the proxy."""
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if select.select([connection], [], [], 0.05)[0]:
            os.kill(pid, (connection.recv(1) or [signal.SIGKILL])[0])
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(OSError):
        connection.sendall(str(os.waitstatus_to_exitcode(ended[1])).encode())
    os._exit(0)


def _serve():
    before = dict(os.environ)
    gc.disable()
    with _variables_read() as read:
        for name in _IMPORTS:
            with suppress(ModuleNotFoundError):  # Another release of vLLM may lack it.
                importlib.import_module(name)
    # vLLM collects garbage a dozen times as it starts and stops, and would walk every module.
    gc.freeze()
    gc.unfreeze = lambda: None
    gc.enable()
    # Counting no GPUs is enough for torch to call a fork bad, and vLLM would spawn its workers.
    sys.modules["torch"].cuda._is_in_bad_fork = lambda: False
    after = dict(os.environ)
    address = os.path.join(tempfile.gettempdir(), "forks")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(f"\n{_READY}{json.dumps([address, list(read), before, after])}")
        connection = _next_fork(listener)

    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb", buffering=0) as request:
        sys.argv, folder, variables = json.loads(request.readline())
    if pid := os.fork():
        _watch(pid, connection)
    os.setsid()
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables | dict(after.items() - before.items()))
    sys.path[0], tempfile.tempdir = folder, None
    importlib.reload(flags)  # Imported before the recording, so that they are no obstacle.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
