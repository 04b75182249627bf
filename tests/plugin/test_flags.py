import pytest

from model_patches import flags

FLAG = flags.FLAGS["_USE_COREX_MOE_TOPK_SOFTMAX"]


@pytest.mark.parametrize(
    ("text", "value"), [("TRUE", True), ("Yes", True), (" on ", True), ("0", False), ("", None)]
)
def test_flag_spellings(monkeypatch, text, value):
    monkeypatch.setenv("VLLM_USE_COREX_MOE_TOPK_SOFTMAX", text)
    assert FLAG.from_environment() is value


def test_a_flag_set_to_maybe_names_its_variable(monkeypatch):
    monkeypatch.setenv("VLLM_USE_COREX_MOE_TOPK_SOFTMAX", "maybe")
    with pytest.raises(ValueError, match="VLLM_USE_COREX_MOE_TOPK_SOFTMAX is 'maybe'; expected"):
        FLAG.from_environment()
