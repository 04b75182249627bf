"""`/metrics` counts what the workers do, through however many servers."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.tools.compare.process import plugin_report
from model_patches.tools.compare.server import serve
from tests.engine.client import complete, serve_our_layers
from tests.engine.harness import ENVIRONMENT, ON_GPU

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = text_config("tiny")
    return write_random_checkpoint(tmp_path_factory.mktemp("tiny"), config, dtype=torch.bfloat16)


@pytest.mark.skipif(ON_GPU, reason="on a GPU, vLLM's layers run without the library")
def test_fallbacks_are_counted_behind_two_servers(folder, broken_library):
    variables = ENVIRONMENT | {"COREX_LIBRARY": str(broken_library), "VLLM_COREX_STRICT": "0"}
    with serve(folder, ["--api-server-count=2", "--max-model-len=256"], variables) as server:
        before = server.metrics()
        complete(server, [1, 2, 3], max_tokens=4)
        after = server.metrics()
    assert after["corex_accelerated"] == 1
    assert after["corex_fallbacks_total"] > before["corex_fallbacks_total"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"kv_cache_dtype": "fp8"}, {"attention_backend": "TRITON_ATTN"}, {"enforce_eager": True}],
)
def test_replayed_steps_are_counted_or_the_log_says_why_not(folder, options):
    with serve_our_layers(folder, **options) as server:
        complete(server, [1, 2, 3], max_tokens=100)
        found, log = server.metrics(), server.log()
    assert (found["corex_accelerated"], found["corex_fallbacks_total"]) == (1, 0)
    lines = [line for line in log.splitlines() if "not played from a recording" in line]
    if "enforce_eager" not in options:
        assert 80 < found["corex_replayed_steps_total"] < 100 and not lines, plugin_report(log)
    else:
        assert found["corex_replayed_steps_total"] == 0
        assert len(lines) == 1 and lines[0].endswith("decoding runs in no CUDA graph")
