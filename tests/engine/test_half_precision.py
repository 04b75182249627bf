"""On a GPU in bf16, whatever works on stock is as close to float32 transformers as stock is."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest
import torch

from corex_ops.support import chip_of
from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.dispatch.table import ATTENTION_PREFILL, GDN_PREFILL, GROUPED_MOE
from tests.engine.harness import (
    EVERY_FLAG_OFF,
    FUSED_OPS,
    IMAGE_PROMPT,
    ON_GPU,
    PLAIN_STATE_OPS,
    Truth,
    run_engine,
    sequences,
    write_image,
)
from tests.engine.variants import write_adapter

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


def with_prompts(ops):
    ops = ops | {path.name for path in (GDN_PREFILL, GROUPED_MOE)}
    if ON_GPU and not chip_of(torch.device("cuda")).has_wgmma:
        return ops - {ATTENTION_PREFILL.name} | {"corex.qk_norm_rope"}  # vLLM attends
    return ops


OUR_OPS, WITHOUT_RINGS = with_prompts(FUSED_OPS), with_prompts(PLAIN_STATE_OPS)

NEW = 48
BATCHES = [
    sequences(*[96] * size, seed=seed) for seed, size in enumerate([1, 1, 1, 3, 4, 7, 16, 24])
]
# Prompts of 1, 5 and 16 tokens, which our projections hand to the GDN prefill as strided views.
BATCHES += [sequences(NEW + prompt, seed=50) for prompt in (1, 5, 16)]
SCORES = [("score", {"sequences": batch, "new": NEW}) for batch in BATCHES]
LONG, FORCED = sequences(2500, 200, seed=99)
# One answer's median error varies by a quarter with its roundings, so several are pooled.
NEW_ENDINGS = [([*LONG[:2400], *words[:3]], words[3:]) for words in sequences(*[203] * 6, seed=98)]

truth_of = cache(Truth)


class Run(NamedTuple):
    results: list
    ops: set
    log: str
    truth: Truth

    def error(self):
        pairs = zip(BATCHES, self.results, strict=False)
        return torch.cat([self.truth.of_scores(*pair) for pair in pairs]).mean()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return write_image(tmp_path_factory.mktemp("image") / "image.png")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, image, broken_library):
    """Starts every engine at once, since most of their time is start-up on the host."""
    root = tmp_path_factory.mktemp("half")
    # The GDN heads of the real models, so that vLLM's kernels and cache blocks are the usual ones.
    sizes = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    sizes |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    config = text_config("tiny", **sizes)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    stretched = config | {"rope_parameters": config["rope_parameters"] | yarn}
    text = write_random_checkpoint(root / "text", config, dtype=torch.bfloat16)
    vision = write_random_checkpoint(root / "vision", stretched, dtype=torch.bfloat16, vision=True)
    adapter, merged = write_adapter(text, root)

    def forced(prompt, answer=FORCED, **more):
        return ("answer", {"prompt": prompt, "new": len(answer), "forced": answer, **more})

    cached = [forced(LONG), *(forced(*pair) for pair in NEW_ENDINGS), ("describe", {})]
    seeing = [forced(IMAGE_PROMPT, image=image)]
    no_video = {"limit_mm_per_prompt": {"video": 0}}
    lora = {"enable_lora": True, "max_lora_rank": 8, "adapter": str(adapter)}
    adapted = [*SCORES, ("drop_adapter", {}), *SCORES]
    broken = {"COREX_LIBRARY": str(broken_library), "VLLM_COREX_STRICT": "0"}
    no_prefill = {"VLLM_USE_COREX_GDN_CHUNK_RECURRENT": "0"}
    default_prefill = {"environment": no_prefill, "additional_config": {}}
    stock = {"side": "stock"}
    # name: the checkpoint, its float32 truth, the calls, and the engine's options
    cases = {
        "lora": (text, merged, adapted, lora),
        "stock lora": (text, merged, adapted, lora | stock),
        "fp8 cache": (text, text, SCORES, {"kv_cache_dtype": "fp8"}),
        "stock fp8 cache": (text, text, SCORES, {"kv_cache_dtype": "fp8"} | stock),
        "vision": (vision, vision, SCORES + seeing, no_video),
        "stock vision": (vision, vision, SCORES + seeing, no_video | stock),
        "default": (text, text, SCORES + cached, {"moe_backend": "auto"}),
        "stock": (text, text, SCORES + cached, stock),
        "eager": (text, text, SCORES, {"enforce_eager": True}),
        "bf16 state": (text, text, SCORES, {"mamba_ssm_cache_dtype": "bfloat16"}),
        "flags off": (text, text, SCORES, {"environment": EVERY_FLAG_OFF}),
        "their prefill": (text, text, SCORES, {"environment": no_prefill}),
        "their default prefill": (text, text, SCORES + cached, default_prefill),
        "offload": (text, text, SCORES, {"cpu_offload_gb": 0.01}),
        "broken library": (text, text, SCORES, {"environment": broken}),
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 1) as pool:
        futures = {
            name: pool.submit(run_engine, folder, calls, **options)
            for name, (folder, _, calls, options) in cases.items()
        }

        def finished(name):
            results, (ops,), log = futures[name].result()
            return Run(results, ops, log, truth_of(cases[name][1]))

        yield finished


def assert_as_close(error, stock_error):
    assert error <= 1.25 * stock_error


@pytest.mark.parametrize("name", ["default", "eager", "bf16 state"])
def test_our_layers(runs, name):
    assert runs(name).ops >= (WITHOUT_RINGS if name == "bf16 state" else OUR_OPS)
    assert not runs("stock").ops
    assert_as_close(runs(name).error(), runs("stock").error())


@pytest.mark.parametrize("name", ["their prefill", "their default prefill"])
def test_vllms_gdn_prefill_between_our_projections(runs, name):
    run = runs(name)
    assert run.log.count("not played from a recording: vLLM's GDN prefill runs") == 1
    assert WITHOUT_RINGS - run.ops == {GDN_PREFILL.name}
    assert_as_close(run.error(), runs("stock").error())


def test_an_fp8_cache(runs):
    assert runs("fp8 cache").ops >= OUR_OPS
    assert_as_close(runs("fp8 cache").error(), runs("stock fp8 cache").error())


def test_every_flag_off_inside_cuda_graphs(runs):
    assert not runs("flags off").ops and " paths on " in runs("flags off").log
    assert_as_close(runs("flags off").error(), runs("stock").error())


def test_an_image_with_yarn(runs, image):
    ours, stock = runs("vision"), runs("stock vision")
    assert ours.ops >= OUR_OPS
    assert_as_close(ours.error(), stock.error())
    assert_as_close(
        *(run.truth.of_answer(run.results[-1], image).median() for run in (ours, stock))
    )


def test_a_promised_checkpoint_never_written(runs):
    ours, stock = runs("default"), runs("stock")
    hits = [run.results[-1 - len(NEW_ENDINGS) : -1] for run in (ours, stock)]
    # Rings make our blocks longer than stock's, but both sides find two.
    assert all(answer["cached"] > 2000 for answers in hits for answer in answers)
    assert_as_close(*(ours.truth.of_answers(answers).median() for answers in hits))


def test_expert_weights_repacked_at_load(runs):
    assert runs("default").results[-1]["backend"] == "TRITON"


@pytest.mark.parametrize(
    ("name", "baseline", "reason"),
    [
        pytest.param("offload", "stock", "offloaded to the CPU", id="cpu_offload"),
        pytest.param("broken library", "stock", "undefined symbol", id="another_torch_build"),
    ],
)
def test_what_stays_on_stock_layers(runs, name, baseline, reason):
    run = runs(name)
    (line,) = (line for line in run.log.splitlines() if "every layer stays vLLM's own" in line)
    assert reason in line and not run.ops
    assert_as_close(run.error(), runs(baseline).error())


def test_lora_skipped_by_reading_weight(runs):
    """Inside CUDA graphs, with an adapter on `in_proj_qkv` and the experts."""
    run, base = runs("lora"), runs("stock").truth
    assert run.ops >= OUR_OPS
    assert_as_close(run.error(), runs("stock lora").error())
    assert run._replace(truth=base).error() > 5 * run.error()
    plain = run._replace(results=run.results[-len(SCORES) :], truth=base)
    assert_as_close(plain.error(), runs("stock").error())
