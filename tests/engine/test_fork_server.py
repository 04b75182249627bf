"""A fork stands for a new interpreter, or is not used. A mistake here would only show as time."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.engine.harness import ENVIRONMENT, EVERY_FLAG_OFF

pytestmark = pytest.mark.engine

SCRIPT = """
import os, sys, time
from model_patches import flags
print(os.getpid(), "vllm" in sys.modules, flags._USE_COREX_LINEAR)
time.sleep(float(sys.argv[1]))
sys.exit(3)
"""


@pytest.fixture
def start(fork_server, tmp_path):
    if fork_server is None:
        pytest.skip("needs OMP_NUM_THREADS=1 and no GPU")
    (tmp_path / "script.py").write_text(SCRIPT)

    def start(seconds, **variables):
        command = [sys.executable, "-u", "-m", "script", str(seconds)]
        variables = os.environ | ENVIRONMENT | variables
        return fork_server.child(
            command, variables, cwd=tmp_path, stdout=subprocess.PIPE, text=True
        )

    return start


@pytest.mark.parametrize(
    ("variables", "is_forked"),
    [
        ({}, True),
        (EVERY_FLAG_OFF, True),
        ({"COREX_LIBRARY": "another"}, False),
        ({"VLLM_PLUGINS": "another"}, False),
    ],
)
def test_only_what_the_imports_read_needs_a_new_interpreter(start, variables, is_forked):
    with start(0, **variables) as process:
        _, *found = process.stdout.read().split()
        assert process.wait() == 3
    assert found == [str(is_forked), str(variables != EVERY_FLAG_OFF)]


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_fork_ends_with_its_proxy(start, stop):
    with start(600) as process:
        fork = psutil.Process(int(process.stdout.readline().split()[0]))
        getattr(process, stop)()
        fork.wait(timeout=30)
