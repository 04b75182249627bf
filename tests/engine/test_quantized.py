"""Quantized checkpoints on the CPU platform, in float32, against transformers on the plain twin."""

import json

import pytest

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import (
    BATCH_PROBE,
    FORGET,
    IMAGE_PROMPT,
    ON_GPU,
    Truth,
    dense_config,
    run_engine,
    sequences,
    write_image,
)
from tests.engine.variants import write_adapter
from tests.quantization.writers import (
    EXPERTS,
    WITH_HEAD,
    awq,
    compressed,
    compressed_fp8_by_channel,
    fp8,
    gptq,
    lacked_for,
    modelopt_mixed,
    write_quantized,
)

pytestmark = [pytest.mark.engine, pytest.mark.skipif(ON_GPU, reason="needs the CPU platform")]

BATCH = sequences(9, 238, 21)
SCORES = [("score", {"sequences": batch, "new": 8}) for batch in (BATCH, BATCH[:1])]
FLOAT32 = {"dtype": "float32", "max_num_batched_tokens": 200}


def write_plain(folder, width, **form):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    config = text_config("tiny", num_experts=5, full_attention_interval=2, **widths)
    return write_random_checkpoint(folder / "plain", config, **form)


def largest_error(twin, together, alone):
    return Truth(twin).of_scores(BATCH + BATCH[:1], together + alone).max()


def test_narrow_fp8_experts_with_an_image_and_a_reload(tmp_path):
    (first, first_twin), (second, second_twin) = (
        write_quantized(write_plain(root, 128, seed=seed, vision=True), root, fp8())
        for seed, root in enumerate([tmp_path / "first", tmp_path / "second"])
    )
    image = write_image(tmp_path / "image.png")
    seeing = ("answer", {"prompt": IMAGE_PROMPT, "new": 4, "image": image})
    (answer, _, *scores), (ops,), _ = run_engine(
        first,
        [seeing, ("reload", {"folder": str(second)}), *SCORES],
        engine="tests.engine.updating_probe:UpdatingProbe",
        limit_mm_per_prompt={"video": 0, "image": {"count": 1, "width": 192, "height": 128}},
        **FLOAT32,
    )
    assert ops >= {"corex.linear [fp8]", "corex.fused_moe [fp8]", "corex.gdn_replay"}
    assert Truth(first_twin).of_answer(answer, image).max() < 1e-4
    assert largest_error(second_twin, *scores) < 1e-4


def test_awq_on_two_tensor_parallel_ranks(tmp_path):
    folder, twin = write_quantized(write_plain(tmp_path, 256), tmp_path, awq(64))
    scores, ranks, _ = run_engine(folder, SCORES, tensor_parallel_size=2, **FLOAT32)
    assert [ops >= {"corex.linear [int4]", "corex.fused_moe [int4]"} for ops in ranks] == [True] * 2
    assert largest_error(twin, *scores) < 1e-4


def test_gptq_experts_split_over_two_ranks_are_batch_invariant(tmp_path):
    folder, twin = write_quantized(write_plain(tmp_path, 512), tmp_path, gptq(128), EXPERTS)
    together, alone = (("answers", {"prompts": batch, "new": 4}) for batch in (BATCH, BATCH[-1:]))
    (batch, _, solo), ranks, _ = run_engine(
        folder,
        [together, FORGET, alone],
        environment={"VLLM_BATCH_INVARIANT": "1"},
        engine=BATCH_PROBE,
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        **FLOAT32,
    )
    expected = {"corex.linear, invariant", "corex.fused_moe, invariant [int4]"}
    assert batch[-1:] == solo and [ops >= expected for ops in ranks] == [True] * 2
    assert Truth(twin).of_answers(batch).max() < 1e-4


def test_lora_on_a_dense_model_in_four_bits(tmp_path):
    plain = write_random_checkpoint(tmp_path / "plain", dense_config())
    folder, twin = write_quantized(plain, tmp_path, compressed(32, symmetric=False))
    adapter, merged = write_adapter(twin, tmp_path, ("in_proj_qkv", "o_proj", "up_proj"))
    calls = [
        ("answers", {"prompts": BATCH, "new": 8, "adapters": [str(adapter), str(adapter), None]}),
        FORGET,
        ("answers", {"prompts": BATCH[:1], "new": 8}),
    ]
    options = {"enable_lora": True, "max_lora_rank": 8, "engine": BATCH_PROBE}
    (mixed, _, alone), (ops,), _ = run_engine(folder, calls, **FLOAT32 | options)
    assert "corex.linear [int4]" in ops
    assert Truth(merged).of_answers(mixed[:2]).max() < 1e-4
    assert Truth(twin).of_answers(mixed[2:] + alone).max() < 1e-4


def test_nvidias_mix_on_two_ranks(tmp_path):
    plain = write_plain(tmp_path, 128)
    writer = modelopt_mixed(json.loads((plain / "config.json").read_text()))
    folder, twin = write_quantized(plain, tmp_path, writer, WITH_HEAD)
    scores, ranks, _ = run_engine(folder, SCORES, tensor_parallel_size=2, **FLOAT32)
    expected = {"corex.linear [fp8]", "corex.fused_moe [nvfp4]", "corex.linear [nvfp4]"}
    assert [ops >= expected for ops in ranks] == [True] * 2
    assert largest_error(twin, *scores) < 1e-4


def test_lora_on_the_shared_expert_beside_fp8_experts_that_ranks_cut_inside_a_block(tmp_path):
    folder, twin = write_quantized(write_plain(tmp_path, 128), tmp_path, fp8())
    targets = "shared_expert.up_proj", "shared_expert.down_proj"
    adapter, merged = write_adapter(twin, tmp_path, targets)
    call = "answers", {"prompts": BATCH, "new": 4, "adapters": [str(adapter), str(adapter), None]}
    options = {"enable_lora": True, "max_lora_rank": 8, "engine": BATCH_PROBE}
    options |= {"lora_target_modules": ["gate_up_proj", "down_proj"], "tensor_parallel_size": 2}
    (answers,), (ops, _), _ = run_engine(folder, [call], **FLOAT32 | options)
    assert "corex.fused_moe [fp8]" in ops
    assert Truth(merged).of_answers(answers[:2]).max() < 1e-4
    assert Truth(twin).of_answers(answers[2:]).max() < 1e-4


def test_modules_in_a_format_that_we_lack_keep_vllms_method_and_the_rest_is_ours(tmp_path):
    lacked = [
        "model.layers.0.linear_attn.in_proj_qkvz",
        "model.layers.0.mlp.experts",
        "model.layers.1.self_attn.o_proj",
        "model.layers.2.mlp.shared_expert.down_proj",
        "lm_head",
    ]
    writer = lacked_for(compressed_fp8_by_channel(), *lacked)
    folder, twin = write_quantized(write_plain(tmp_path, 128), tmp_path, writer, WITH_HEAD)
    probe = "tests.engine.lending_probe:LendingProbe"
    (*scores, lent), (ops,), log = run_engine(
        folder, [*SCORES, ("lent", {})], engine=probe, **FLOAT32
    )
    assert lent == sorted(lacked)
    assert "vLLM's kernels run 5 modules (down_proj, experts, in_proj_qkvz, lm_head, o_proj)" in log
    assert ops >= {"corex.linear [fp8]", "corex.fused_moe [fp8]", "corex.gdn_replay"}
    assert largest_error(twin, *scores) < 1e-4
