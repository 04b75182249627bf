"""An agent's second turn on a cached conversation, beside the same turn from nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import FORGET, ON_GPU, Truth, float32_config, run_engine, sequences
from tests.engine.variants import write_drafter

pytestmark = pytest.mark.engine

(FIRST, ADDED), (FORCED,) = sequences(1250, 90), sequences(200 if ON_GPU else 6, seed=1)
UNIT = 64
# Every token takes every expert, so that no near tie can flip one.
SIZES = {"num_experts_per_tok": 8, "full_attention_interval": 2}
ENGINES = {
    "float32 auto": {"prefix_match_unit": UNIT},
    "float32 fp8": {},
    "bfloat16 auto": {},
    "bfloat16 fp8": {"prefix_match_unit": UNIT},
}


def answer(prompt, forced):
    return "answer", {"prompt": prompt, "new": len(forced), "forced": forced}


def run_turns(name, root):
    dtype, cache = name.split()
    config = float32_config(**SIZES) if dtype == "float32" else text_config("tiny", **SIZES)
    folder = write_random_checkpoint(root / name, config, dtype=torch.bfloat16)
    options = {"dtype": dtype, "kv_cache_dtype": cache, "max_num_seqs": 2} | ENGINES[name]
    if ON_GPU:
        folder = write_drafter(folder, root / f"{name} mtp")
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 3}
    second = answer(FIRST + FORCED[:6] + ADDED, FORCED)
    (cold, _, _, hit), (ops,), _ = run_engine(
        folder,
        [second, FORGET, answer(FIRST, FORCED[:6]), second],
        environment={"VLLM_USE_COREX_FUSED_PAGED_PREFILL": "1"},
        **options,
    )
    assert ops >= {"corex.gdn_prefill", "corex.attention_prefill"}
    assert cold["cached"] == 0 < hit["cached"]
    if ENGINES[name]:
        assert hit["cached"] == len(FIRST) // UNIT * UNIT
    return folder, cold, hit


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    items = [item for item in request.session.items if item.module is request.module]
    names, root = (
        {item.callspec.params["engine"] for item in items},
        tmp_path_factory.mktemp("hits"),
    )
    with ThreadPoolExecutor(4 if ON_GPU else 1) as pool:
        yield {name: pool.submit(run_turns, name, root) for name in names}


@pytest.mark.parametrize(
    "engine", ["float32 auto", pytest.param("float32 fp8", marks=pytest.mark.gpu)]
)
def test_a_hit_gives_the_cold_log_probabilities(runs, engine):
    _, cold, hit = runs[engine].result()
    assert hit["logprobs"] == pytest.approx(cold["logprobs"], abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["bfloat16 auto", "bfloat16 fp8"])
def test_a_hit_is_as_near_to_transformers(runs, engine):
    folder, *answers = runs[engine].result()
    cold, hit = map(Truth(folder).of_answer, answers)
    print(f"mean errors: cold {cold.mean():.4f}, hit {hit.mean():.4f}")
    more = hit - cold
    assert more.mean() <= 3 * more.std() / len(more) ** 0.5
