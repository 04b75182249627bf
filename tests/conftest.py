import os
import subprocess

import pytest
import torch
from hypothesis import HealthCheck, settings

from model_patches.tools.compare import process, server
from tests.engine.fork_server import ForkServer

os.environ.update(process.QUIET_VLLM, HF_HUB_OFFLINE="1")
_FIRST_VARIABLES = dict(os.environ)

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("COREX_TEST_EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def fork_server(request):
    """Starts the engines where a fork is safe: with no GPU and one thread. Otherwise None."""
    is_safe = not torch.cuda.is_available() and os.environ.get("OMP_NUM_THREADS") == "1"
    # The soak measures the memory of the server's own process tree.
    if not is_safe or any(item.get_closest_marker("soak") for item in request.session.items):
        yield None
        return
    with ForkServer(_FIRST_VARIABLES) as forks, pytest.MonkeyPatch.context() as patch:
        for module in process, server:
            patch.setattr(module, "child", forks.child)
        yield forks


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a tiny dense model whose MTP drafts are mostly, but not always, accepted."""
    from tests.training import write_trained

    return write_trained(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def trained_for_two_ranks(tmp_path_factory):
    from tests.training import DENSE, write_trained

    return write_trained(tmp_path_factory.mktemp("halves"), DENSE | {"linear_num_key_heads": 2})


@pytest.fixture(scope="session")
def broken_library(tmp_path_factory):
    """A library with an unresolved symbol, as one built against another torch has."""
    path = tmp_path_factory.mktemp("broken") / "libcorex.so"
    source = "extern int from_another_torch; int* use = &from_another_torch;"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path
