"""Which engines and batches keep vLLM's sampler."""

from types import SimpleNamespace as Fields

import numpy as np
import pytest

from model_patches import flags
from model_patches.engine.sampling import rules


def why_not(drafting=None, watermark=None, is_sharded=False, tokens=248320, **sampler):
    config = Fields(
        speculative_config=drafting and Fields(**{"fly_window_size": None} | drafting),
        watermark_config=watermark,
        parallel_config=Fields(enable_batch_sharded_sampling=is_sharded),
    )
    plain = {"logits_processors": [0] * 3, "return_sampling_mask": False, "use_fp64_gumbel": False}
    return rules.why_not_our_sampler(
        config, Fields(req_states=Fields(vocab_size=tokens), **plain | sampler)
    )


@pytest.fixture(autouse=True)
def release(monkeypatch):
    monkeypatch.setattr(rules.vllm, "__version__", "0.36.0")


def test_plain_engines_take_ours_unless_the_flag_is_off(monkeypatch):
    assert why_not() is why_not({"rejection_sample_method": "synthetic"}) is None
    monkeypatch.setattr(flags, "_USE_COREX_SAMPLER", False)
    assert why_not() == "VLLM_USE_COREX_SAMPLER is off"


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ({"watermark": object()}, "watermarking"),
        ({"is_sharded": True}, "sharded"),
        ({"drafting": {"rejection_sample_method": "block"}}, "block"),
        ({"drafting": {"rejection_sample_method": "synthetic", "fly_window_size": 2}}, "FLy"),
        ({"logits_processors": [0] * 4}, "custom"),
        ({"return_sampling_mask": True}, "masks"),
        ({"use_fp64_gumbel": True}, "float64"),
        ({"tokens": 2**18 + 1}, "262144"),
    ],
)
def test_the_reason_names_the_setting(setting, word):
    assert word in why_not(**setting)


def test_only_a_request_with_a_thinking_budget_is_refused():
    thinking = Fields(enabled=True, use_thinking_budget=np.array([False, True, False]))
    sampler = Fields(thinking_budget_state=thinking, trace_replay_state=None)
    assert rules.may_refuse_requests(sampler)
    assert not rules.requests_left_to_vllm(sampler, np.array([2, 0]))
    ((reason, requests),) = rules.requests_left_to_vllm(sampler, np.array([2, 1])).items()
    assert "thinking" in reason and requests.tolist() == [False, True]


def why_gathered(own=range(512, 1000), lora=None, masked=None, counts_nans=False):
    config = Fields(lora_config=lora, model_config=Fields(masked_token_ids=masked))
    sampler = Fields(compute_nans=counts_nans, req_states=Fields(vocab_size=1000))
    return rules.why_logits_are_gathered(config, sampler, own)


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ({"lora": object()}, "LoRA"),
        ({"masked": [3]}, "masks"),
        ({"counts_nans": True}, "NaN"),
        ({"own": range(1000, 1000)}, "none"),
        ({"own": range(1000)}, "all"),
        ({"own": range(496, 992)}, "multiple of 32"),
    ],
)
def test_settings_that_need_whole_logits(setting, word):
    assert why_gathered() is None and word in why_gathered(**setting)
