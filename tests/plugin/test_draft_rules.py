"""Which ways to draft keep our layers, and what `doctor` says of them."""

import pytest

from model_patches.checkpoints import text_config, write_config
from model_patches.checkpoints.drafters import drafter_config, write_random_drafter

vllm_config = pytest.importorskip("vllm.config")


def with_drafts(folder, **drafts):
    """They are added afterwards, since the CPU platform would refuse them."""
    from tests.quantization.loading import engine_config

    config = engine_config(write_config(folder / "target", text_config("tiny")))
    config.speculative_config = vllm_config.SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        num_speculative_tokens=3,
        **drafts,
    )
    return config


@pytest.mark.parametrize("method", ["ngram_gpu", "dflash"])
def test_the_target_is_ours_and_a_drafter_of_vllms_is_named(tmp_path, method):
    from model_patches.engine import verdict

    drafts, has_model = {"method": method}, method == "dflash"
    if has_model:
        config = drafter_config(method, text_config("tiny"))
        drafts["model"] = str(write_random_drafter(tmp_path / "drafter", config))
    config = with_drafts(tmp_path, **drafts)
    assert verdict.judge(config).reasons == []
    named = f"the drafter ({method}) runs on vLLM's layers"
    assert (named in verdict.shortfalls(config)) == has_model
    config.speculative_config.custom_method = "mine"
    assert verdict.judge(config).reasons == ["the drafts come from mine"]


def test_a_qwen3_5_is_no_draft_model(tmp_path):
    config = with_drafts(tmp_path, method="draft_model", model=str(tmp_path / "target"))
    with pytest.raises(ValueError, match=r"cannot run a Qwen3\.5 as a draft model"):
        config.__post_init__()
