"""Which engines keep their GDN states plain, in vLLM's own pages."""

import pytest

from model_patches import flags
from model_patches.checkpoints import text_config, write_config

vllm_config = pytest.importorskip("vllm.config")


def with_connector(config, _):
    config.kv_transfer_config = vllm_config.KVTransferConfig("ExampleConnector", kv_role="kv_both")


def with_invariance(_, monkeypatch):
    monkeypatch.setattr(flags, "_BATCH_INVARIANT", True)


def with_many_drafts(config, monkeypatch):
    monkeypatch.setattr(type(config), "num_speculative_tokens", 16)


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({}, None, None),
        ({}, with_connector, "a KV connector is enabled"),
        ({}, with_invariance, "VLLM_BATCH_INVARIANT is on"),
        ({}, with_many_drafts, "there are over 15 drafts"),
        ({"mamba_ssm_cache_dtype": "bfloat16"}, None, "the recurrent state is not float32"),
        (
            {"mamba_cache_dtype": "float32"},
            None,
            "the convolution's state is not in the model's dtype",
        ),
    ],
)
def test_the_reason_and_the_page(tmp_path, monkeypatch, options, change, reason):
    from model_patches.engine.qwen3_5.model import Qwen3_5MoeForCausalLM as Model
    from model_patches.engine.rules import why_states_stay_plain
    from tests.quantization.loading import engine_config

    monkeypatch.setenv("VLLM_USE_COREX_GDN_REPLAY", "1")
    config = engine_config(write_config(tmp_path, text_config("tiny")), dtype="bfloat16", **options)
    if change:
        change(config, monkeypatch)
    assert why_states_stay_plain(config) == reason
    shapes = Model.get_mamba_state_shape_from_config(config)
    assert len(shapes) == len(Model.get_mamba_state_dtype_from_config(config))
    assert (shapes[1:] == ((4, 128, 128),)) == bool(reason)
