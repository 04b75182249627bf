"""Whose attention backend a GPU gets. The chips and the engine's settings are stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from corex_ops import _library
from model_patches import flags
from model_patches.rules.attention import why_engine_attends

GPU = torch.device("cuda:0")
FLAG = flags.FLAGS["_USE_COREX_FUSED_PAGED_PREFILL"]


@pytest.fixture
def machine(monkeypatch):
    def machine(arch, variable=""):
        monkeypatch.setattr(_library, "code_arch", lambda index: arch)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(arch, 10))
        monkeypatch.setenv(FLAG.variable, variable)
        monkeypatch.setattr(flags, FLAG.name, variable != "0")

    return machine


@pytest.mark.parametrize(
    ("arch", "variable", "dtype", "head_size", "has_flash", "reason"),
    [
        (90, "", torch.bfloat16, 256, True, None),
        (90, "0", torch.bfloat16, 256, False, "is off"),
        (90, "", torch.float32, 256, False, "needs bfloat16 or float16"),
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
    ("section", "name", "value", "reason"),
    [
        ("cache_config", "cache_dtype", "bfloat16", None),
        ("cache_config", "cache_dtype", "float16", "the KV cache is float16"),
        ("cache_config", "cache_dtype", "fp8", "the KV cache is fp8"),
        ("cache_config", "sliding_window", 512, "attention has a sliding window"),
        ("attention_config", "backend", "FLASH_ATTN", "an attention backend was chosen"),
        ("attention_config", "flash_attn_version", 2, "an attention backend was chosen"),
        ("attention_config", "use_non_causal", True, "attention is not causal"),
    ],
)
def test_settings_that_even_the_flag_does_not_overrule(machine, section, name, value, reason):
    vllm_config = pytest.importorskip("vllm.config")
    from model_patches.engine.rules import why_attention_stays_stock

    config = SimpleNamespace(
        model_config=SimpleNamespace(
            dtype=torch.bfloat16, get_head_size=lambda: 256, rswa_window=None, is_mm_prefix_lm=False
        ),
        device_config=SimpleNamespace(device=GPU),
        cache_config=vllm_config.CacheConfig(),
        attention_config=vllm_config.AttentionConfig(),
        kv_transfer_config=None,
        quant_config=None,
    )
    setattr(getattr(config, section), name, value)
    machine(90, "1")
    assert why_attention_stays_stock(config) == reason
