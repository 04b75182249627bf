import pytest

from model_patches import flags
from model_patches.checkpoints import text_config, write_config
from model_patches.engine.cpu_platform.detection import platform_if_needed

vllm = pytest.importorskip("vllm")
pytestmark = pytest.mark.skipif(platform_if_needed() is None, reason="vLLM has its own platform")


def engine_config(folder, model=None, **options):
    write_config(folder, text_config("tiny", **(model or {})))
    return vllm.EngineArgs(model=str(folder), **options).create_engine_config()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"enable_lora": True}, "LoRA on experts"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "a KV cache of type int8"),
        ({"kv_offloading_size": 1}, "KV offloading"),
        ({"use_replayssm": True, "model": {"hidden_act": "gelu"}}, "ReplaySSM outside our"),
        (
            {
                "model": {
                    "quantization_config": {
                        "quant_method": "fp8",
                        "activation_scheme": "dynamic",
                        "fmt": "e5m2",
                    }
                }
            },
            r"fp8 quantization \(our kernels lack fp8 with e5m2 values",
        ),
    ],
)
def test_refused_before_loading(tmp_path, options, cause):
    with pytest.raises(ValueError, match=f"No GPU was found.*cannot run {cause}"):
        engine_config(tmp_path, **options)


def test_batch_invariance_needs_our_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(flags, "_BATCH_INVARIANT", True)
    monkeypatch.setattr(flags, "_USE_COREX", False)
    with pytest.raises(ValueError, match="cannot run VLLM_BATCH_INVARIANT outside our"):
        engine_config(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, "LoRA is combined"),
        ({"attention_backend": "TRITON_ATTN"}, "an attention backend was chosen"),
        ({"model": {"hidden_act": "gelu"}}, "the model has hidden_act"),
        ({"dtype": "bfloat16", "hf_overrides": {"head_dtype": "float32"}}, "head_dtype is"),
    ],
)
def test_batch_invariance_refuses_vllms_kernels(tmp_path, monkeypatch, options, cause):
    from model_patches.engine.qwen3_5.model import Qwen3_5MoeForCausalLM

    monkeypatch.setattr(flags, "_BATCH_INVARIANT", True)
    with pytest.raises(ValueError, match=f"needs corex-ops' layers, but {cause}"):
        Qwen3_5MoeForCausalLM(vllm_config=engine_config(tmp_path, **options))


def test_runs_eagerly_and_keeps_the_state_dtype(tmp_path):
    config = engine_config(
        tmp_path, compilation_config={"mode": 3}, mamba_ssm_cache_dtype="bfloat16"
    )
    assert config.compilation_config.mode == 0
    assert config.cache_config.mamba_ssm_cache_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alibi_slopes": [1.0]}, "ALiBi"),
        ({"sinks": [0.0]}, "sinks"),
        ({"sliding_window": 8}, "a sliding window"),
        ({"logits_soft_cap": 30.0}, "soft-capped"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "a KV cache of type int8"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
    ],
)
def test_attention_names_what_it_lacks(options, cause):
    from model_patches.engine.qwen3_5.attention_backend import CorexAttentionImpl

    with pytest.raises(NotImplementedError, match=f"does not support {cause}"):
        CorexAttentionImpl(1, 64, 0.125, **options)
