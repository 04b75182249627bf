"""Which engines get CUDA graphs for longer prompts than vLLM gives them."""

from types import SimpleNamespace

import pytest
from vllm.config import CompilationConfig

from model_patches import flags
from model_patches.checkpoints import text_config, write_config
from model_patches.engine import prompt_graphs
from tests.quantization.loading import engine_config


@pytest.fixture
def most_tokens(tmp_path, monkeypatch):
    """As `widen` leaves it, before vLLM fills in its defaults."""
    widen, seen = prompt_graphs.widen, []

    def watched(config):
        widen(config)
        seen.append(config.compilation_config.max_prefill_cudagraph_capture_tokens)
        raise StopIteration

    def of(size="35B-A3B", chip=90, **options):
        card = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: divmod(chip, 10))
        monkeypatch.setattr(prompt_graphs, "current_platform", card)
        write_config(tmp_path, text_config(size))
        with pytest.raises(StopIteration):  # The CPU platform would refuse some of these.
            engine_config(tmp_path, dtype="bfloat16", **{"enforce_eager": False} | options)
        return seen[0]

    monkeypatch.setattr(prompt_graphs, "widen", watched)
    return of


def test_a_light_model_on_hopper(most_tokens):
    assert most_tokens() == 3072


@pytest.mark.parametrize(
    "options",
    [
        {"size": "27B"},
        {"chip": 89},
        {"enforce_eager": True},
        {"optimization_level": 1},
        {"data_parallel_size": 2},
        {"attention_backend": "FLASH_ATTN"},
        {"enable_return_routed_experts": True},
        {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
        {"kv_cache_memory_bytes": 1 << 30},
        {"compilation_config": {"prefill_cudagraph_capture_token_sizes": [16]}},
        {"compilation_config": {"max_cudagraph_capture_size": 16}},
    ],
    ids=str,
)
def test_others_keep_vllms_sizes(most_tokens, options):
    assert most_tokens(**options) is None


def test_vllm_then_captures_longer_prompts_and_the_same_decodes(tmp_path):
    write_config(tmp_path, text_config("35B-A3B"))

    def sizes(most):
        config = engine_config(tmp_path, dtype="bfloat16", max_num_batched_tokens=8192)
        config.model_config.enforce_eager = False
        config.compilation_config = graphs = CompilationConfig(
            cudagraph_mode="FULL_AND_PIECEWISE", max_prefill_cudagraph_capture_tokens=most
        )
        config._set_cudagraph_sizes()
        return (
            graphs.prefill_cudagraph_capture_token_sizes,
            graphs.decode_cudagraph_capture_request_sizes,
        )

    (usual, decodes), (widened, same) = sizes(None), sizes(3072)
    assert usual[-1] <= 512 and {2048, 3072} <= set(widened) and len(widened) < 40
    assert same == decodes


def test_the_flag(most_tokens, monkeypatch):
    monkeypatch.setattr(flags, "_USE_COREX_PROMPT_GRAPHS", False)
    assert most_tokens() is None


def test_a_ranks_share_counts():
    whole, half = (prompt_graphs.tokens_bound_by_the_host(text_config("27B"), n) for n in (1, 2))
    assert (whole, half) == (0, 1024)
