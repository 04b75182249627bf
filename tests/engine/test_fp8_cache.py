"""Engines with an FP8 KV cache, against transformers with its keys and values rounded alike."""

import sys

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import BATCH_PROBE, ON_GPU, Truth, run_engine, sequences
from tests.engine.variants import write_drafter
from tests.quantization import writers

pytestmark = pytest.mark.engine
on_cpu = pytest.mark.skipif(ON_GPU, reason="needs the CPU platform")

CONFIG = text_config("tiny", num_experts=5, full_attention_interval=2, num_hidden_layers=2)
OUR_ATTENTION = {"corex.attention_prefill", "corex.attention_decode"}
BATCH = sequences(9, 238)
SCORES = ("score", {"sequences": BATCH, "new": 8})
FLOAT32 = {"dtype": "float32", "max_num_batched_tokens": 200}


def round_the_cache(truth, monkeypatch, fp8, key_scale=1.0, value_scale=1.0):
    def rounded(x, scale):
        most = torch.finfo(fp8).max
        return (x / scale).clamp(-most, most).to(fp8).float() * scale

    layers = [module for module in truth.engine.model.modules() if hasattr(module, "v_proj")]
    for layer in layers:
        layer.v_proj.register_forward_hook(lambda _, __, value: rounded(value, value_scale))
    source = sys.modules[type(layers[0]).__module__]
    rotate = source.apply_rotary_pos_emb

    def rotate_and_round(*arguments):
        query, key = rotate(*arguments)
        return query, rounded(key, key_scale)

    monkeypatch.setattr(source, "apply_rotary_pos_emb", rotate_and_round)


def assert_rounds_alike(folder, scores, monkeypatch, *rounding):
    """By the median, since a last bit of float32 now and then decides a whole step of FP8."""
    truth = Truth(folder)
    assert truth.of_scores(BATCH, scores).median() > 1e-3
    round_the_cache(truth, monkeypatch, *rounding)
    assert truth.of_scores(BATCH, scores).median() < 1e-4


@on_cpu
def test_a_checkpoint_that_asks_for_e4m3_with_scales_that_saturate(tmp_path, monkeypatch):
    scales = {"k": 0.005, "v": 0.003}
    extra = {f"model.layers.1.self_attn.{k}_scale": torch.tensor([v]) for k, v in scales.items()}
    writer = writers.compressed(32).listing(kv_cache_scheme=writers.FP8_CACHE)
    plain = write_random_checkpoint(tmp_path / "plain", CONFIG)
    folder, twin = writers.write_quantized(plain, tmp_path, writer, extra=extra)
    (scores,), (ops,), _ = run_engine(folder, [SCORES], **FLOAT32)
    assert ops >= OUR_ATTENTION
    assert_rounds_alike(twin, scores, monkeypatch, torch.float8_e4m3fn, *scales.values())


@on_cpu
def test_e5m2_and_a_cache_hit(tmp_path, monkeypatch):
    folder = write_random_checkpoint(tmp_path, CONFIG)
    answer = ("answer", {"prompt": sequences(1300)[0], "new": 4, "forced": [1, 2, 3, 4]})
    (scores, cold, hit), (ops,), _ = run_engine(
        folder, [SCORES, answer, answer], kv_cache_dtype="fp8_e5m2", dtype="float32"
    )
    assert ops >= OUR_ATTENTION
    assert_rounds_alike(folder, scores, monkeypatch, torch.float8_e5m2)
    assert cold["cached"] == 0 < hit["cached"]
    assert hit["logprobs"] == pytest.approx(cold["logprobs"], abs=1e-4)


@pytest.mark.gpu
def test_drafts_in_cuda_graphs(tmp_path, monkeypatch):
    """Prompts start beside drafts, and every token takes every expert, so that no tie flips one."""
    config = text_config("tiny", num_attention_heads=16, num_experts_per_tok=8)
    plain = write_random_checkpoint(tmp_path / "plain", config, dtype=torch.bfloat16)
    (answers,), (ops,), _ = run_engine(
        write_drafter(plain, tmp_path / "drafter"),
        [("answers", {"prompts": sequences(150, 2500, 5, 1, 700, 20), "new": 80})],
        engine=BATCH_PROBE,
        kv_cache_dtype="fp8",
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        enable_trace_replay=False,
        max_num_seqs=4,
    )
    assert ops >= OUR_ATTENTION
    round_the_cache(truth := Truth(tmp_path / "drafter"), monkeypatch, torch.float8_e4m3fn)
    assert truth.of_answers(answers).mean() < 0.1
