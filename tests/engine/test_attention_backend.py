"""On a GPU, which backend attends, and that ours is as close to float32 as stock is."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from corex_ops.support import chip_of
from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.dispatch import table
from tests.engine.harness import Truth, run_engine, sequences

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

VARIABLE = "VLLM_USE_COREX_FUSED_PAGED_PREFILL"
# Batches that pad their graphs, and long prompts whose chunks share steps with others' decodes.
BATCHES = [sequences(70), sequences(*[90] * 7, seed=1), sequences(60, 2500, 49, 1200, 300, seed=2)]
CALLS = [*(("score", {"sequences": batch, "new": 48}) for batch in BATCHES), ("cache_tokens", {})]
FORCED = {"environment": {VARIABLE: "1"}}
ENGINES = {
    "stock": {"side": "stock"},
    "default": {},
    "forced and eager": FORCED | {"enforce_eager": True},
    "off": {"environment": {VARIABLE: "0"}},
    "chosen": FORCED | {"attention_backend": "FLASH_ATTN"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each engine: its mean error, its cache's tokens, our ops that attended, and its log."""
    heads = {"num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    config = text_config("tiny", **heads)
    folder = write_random_checkpoint(tmp_path_factory.mktemp("heads"), config, dtype=torch.bfloat16)

    def run(options):
        return run_engine(folder, CALLS, max_num_batched_tokens=2048, **options)

    with ThreadPoolExecutor(len(ENGINES)) as pool:
        outcomes = list(pool.map(run, ENGINES.values()))
    truth, found = Truth(folder), {}
    for name, ((*scores, tokens), (ops,), log) in zip(ENGINES, outcomes, strict=True):
        errors = torch.cat([truth.of_scores(*pair) for pair in zip(BATCHES, scores, strict=True)])
        attended = {table.ATTENTION_PREFILL.name, "corex.attention_decode"} & set(ops)
        found[name] = errors.mean(), tokens, attended, log
    return found


@pytest.mark.parametrize("name", list(ENGINES)[1:])
def test_the_result_and_the_cache_are_as_stocks(runs, name):
    (error, tokens, _, _), (stock_error, stock_tokens, _, _) = runs[name], runs["stock"]
    assert error <= 1.25 * stock_error
    assert tokens == stock_tokens


def test_who_attends(runs):
    ours = {name for name, (_, _, attended, _) in runs.items() if attended}
    by_default = {"default"} if chip_of(torch.device("cuda")).has_wgmma else set()
    assert ours == {"forced and eager"} | by_default
    assert all("corex.attention_decode" in runs[name][2] for name in ours)


@pytest.mark.parametrize(
    ("name", "reason"), [("off", f"{VARIABLE} is off"), ("chosen", "backend was chosen")]
)
def test_the_log_says_why_vllm_attends(runs, name, reason):
    assert reason in runs[name][3]
