"""Whose attention backend a GPU gets. The chips are stand-ins."""

import pytest
import torch

from corex_ops import _library, planner
from corex_ops.support import KNOWN_CHIPS
from model_patches import flags
from model_patches.checkpoints import text_config, write_config
from model_patches.dispatch.attention import why_engine_attends

GPU = torch.device("cuda:0")
FLAG = flags.FLAGS["_USE_COREX_FUSED_PAGED_PREFILL"]


@pytest.fixture
def machine(monkeypatch):
    def machine(arch, variable=""):
        monkeypatch.setattr(_library, "describe_chip", lambda index: KNOWN_CHIPS[arch])
        planner._why.cache_clear()
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(arch, 10))
        monkeypatch.setenv(FLAG.variable, variable)
        monkeypatch.setattr(flags, FLAG.name, variable != "0")

    yield machine
    planner._why.cache_clear()


@pytest.mark.parametrize(
    ("arch", "variable", "dtype", "head_size", "has_flash", "reason"),
    [
        (90, "", torch.bfloat16, 256, True, None),
        (90, "0", torch.bfloat16, 256, False, "is off"),
        (90, "", torch.float32, 256, False, "need bfloat16 or float16"),
        (90, "", torch.float16, 64, True, "not 64"),
        (90, "1", torch.float32, 64, True, None),
        (80, "", torch.bfloat16, 256, True, "only on Hopper"),
        (80, "", torch.bfloat16, 256, False, None),
        (120, "1", torch.bfloat16, 256, True, None),
        (75, "", torch.float16, 256, False, "Ampere or later"),
    ],
)
def test_the_flag_and_the_chip(machine, arch, variable, dtype, head_size, has_flash, reason):
    machine(arch, variable)
    found = why_engine_attends(GPU, dtype, head_size, lambda: has_flash)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_dtype": "bfloat16"}, None),
        ({"kv_cache_dtype": "fp8"}, None),
        ({"kv_cache_dtype": "fp8_e5m2"}, None),
        ({"hf_overrides": {"rswa_window": 128}}, "attention has a sliding window"),
        ({"attention_backend": "FLASH_ATTN"}, "an attention backend was chosen"),
        ({"attention_config": {"flash_attn_version": 2}}, "an attention backend was chosen"),
        ({"attention_config": {"use_non_causal": True}}, "attention is not causal"),
    ],
)
def test_settings_that_even_the_flag_does_not_overrule(tmp_path, monkeypatch, options, reason):
    pytest.importorskip("vllm.config")
    from model_patches.engine.rules import why_attention_stays_stock
    from tests.quantization.loading import engine_config

    config = engine_config(write_config(tmp_path, text_config("tiny")), dtype="bfloat16", **options)
    config.device_config.device = GPU  # With the flag set, nothing asks the chip.
    monkeypatch.setenv(FLAG.variable, "1")
    assert why_attention_stays_stock(config) == reason
    config.cache_config.cache_dtype = "nvfp4"  # The CPU platform would refuse it as an option.
    assert "the KV cache is nvfp4" in why_attention_stays_stock(config)
