"""A dense model with tied embeddings, and LoRA, in float32 against transformers."""

import pytest

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import (
    BATCH_PROBE,
    FORGET,
    ON_GPU,
    Truth,
    dense_config,
    run_engine,
    sequences,
)
from tests.engine.variants import write_adapter

pytestmark = pytest.mark.engine

EVERY_KIND = "in_proj_qkv", "out_proj", "q_proj", "o_proj", "up_proj", "down_proj"
PROMPTS = sequences(9, 238, 40)
FLOAT32 = {"dtype": "float32", "max_num_batched_tokens": 200, "engine": BATCH_PROBE}
PATHS = ("paths_taken", {})


def answers(prompts, adapters=None):
    return ("answers", {"prompts": prompts, "new": 8, "adapters": adapters})


def steps(taken, path):
    return {step for step, name, _ in taken[0] if name == path}


def test_a_dense_model_with_tied_embeddings_under_its_published_name(tmp_path):
    folder = write_random_checkpoint(tmp_path, dense_config(tie_word_embeddings=True), vision=True)
    calls = [("score", {"sequences": batch, "new": 8}) for batch in (PROMPTS, PROMPTS[:1])]
    options = FLOAT32 | {"language_model_only": True}
    (together, alone, taken), (ops,), _ = run_engine(folder, [*calls, PATHS], **options)
    assert steps(taken, "corex.linear") == {"projections", "gate and up", "LM head"}
    assert ops >= {
        "corex.silu_gate",
        "corex.gdn_replay",
        "corex.gdn_prefill",
        "corex.attention_prefill",
    }
    assert Truth(folder).of_scores(PROMPTS + PROMPTS[:1], together + alone).max() < 1e-4


@pytest.mark.skipif(ON_GPU, reason="vLLM's LoRA kernels refuse float32; see test_half_precision")
@pytest.mark.parametrize(
    ("config", "targets", "wrapped", "mlp", "ranks"),
    [
        (dense_config(), EVERY_KIND, None, None, 1),
        (dense_config(), EVERY_KIND, None, None, 2),
        (text_config("tiny"), ("in_proj_qkv",), ["in_proj_qkvz"], "corex.fused_moe", 1),
    ],
    ids=["dense", "dense_on_two_ranks", "moe"],
)
def test_lora_skipped_by_reading_weight(tmp_path, config, targets, wrapped, mlp, ranks):
    base = write_random_checkpoint(tmp_path / "base", config)
    adapter, merged = write_adapter(base, tmp_path, targets)
    calls = [answers(PROMPTS, [str(adapter), str(adapter), None]), PATHS, FORGET]
    options = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": wrapped}
    options |= {"tensor_parallel_size": ranks}
    (_, mixed, with_adapter, _, plain, without), _, log = run_engine(
        base, [FORGET, *calls, answers(PROMPTS[:1]), PATHS], **FLOAT32 | options
    )
    assert Truth(merged).of_answers(mixed[:2]).max() < 1e-4
    assert Truth(base).of_answers(mixed[2:] + plain).max() < 1e-4
    assert Truth(base).of_answers(mixed[:2]).max() > 0.1
    assert "projections" in steps(with_adapter, "vLLM") and "LoRA's targets" in log
    assert steps(with_adapter, "corex.gdn_replay") and steps(with_adapter, mlp or "corex.silu_gate")
    assert not steps(without, "vLLM") and "projections" in steps(without, "corex.linear")
