"""What has moved since its release is still found where it was."""

import pkgutil
from types import SimpleNamespace

import pytest


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("qwen3_5.attention_rule", "rules.attention", "why_engine_attends"),
        ("qwen3_5.attention", "rules.engine", "why_attention_stays_stock"),
        ("qwen3_5.ownership", "rules.engine", "reasons_to_stay_stock"),
        ("qwen3_5.rules", "sites", "model_in_engine"),
        ("kv_offload.selection", "rules.kv_offload", "is_offloading_connector"),
        ("path_table", "sites", "ModelOnRank"),
        ("paths", "rules.steps", "explain"),
        ("plugin", "rules.versions", "why_not_this_vllm"),
    ],
)
def test_a_moved_name_is_the_same_thing(old, new, name):
    before, now = (pkgutil.resolve_name(f"model_patches.{place}:{name}") for place in (old, new))
    assert before is now


def test_model_reasons_still_takes_a_quantization():
    from model_patches.qwen3_5.rules import model_reasons

    config = SimpleNamespace(hidden_act="gelu", rope_parameters={})
    assert list(model_reasons(config, "fp8")) == ["the model has hidden_act='gelu'"]
