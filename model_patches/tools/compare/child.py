"""Child processes that never outlast the command."""

import getpass
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_SECONDS_TO_STOP = 30
_LONGEST_TEMPORARY_ROOT = 48


@contextmanager
def child(
    command: Sequence[str], variables: Mapping[str, str], **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """Stops the process and all its workers on the way out. Its errors go to its output."""
    # In a session of its own it gets no Ctrl-C from the terminal, and its workers can be found.
    options |= {"start_new_session": True, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    root, user = tempfile.gettempdir(), getpass.getuser()
    caches = {  # Stock would otherwise compile anew in each run.
        "CUTE_DSL_CACHE_DIR": os.path.join(root, user, "cutlass_python_cache"),
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(root, f"torchinductor_{user}"),
    }
    # vLLM leaves files and sockets in the folder, and a socket's path may have 107 bytes.
    parent = root if len(os.fsencode(root)) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="corex-ops-", dir=parent) as folder,
        subprocess.Popen(
            command, env={**caches, **variables, "TMPDIR": folder}, **options
        ) as process,
    ):
        try:
            yield process
        finally:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=_SECONDS_TO_STOP)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def exit_on_signals() -> None:
    """The first request to stop unwinds the stack, and later ones let that finish."""
    asked = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    stops = [number for number in asked if signal.getsignal(number) != signal.SIG_IGN]  # nohup

    def stop(number: int, _: object) -> None:
        for each in stops:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in stops:
        signal.signal(number, stop)
