"""Prefix caching over the states that our GDN prefill writes from inside a prompt."""

import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.harness import ON_GPU, run_engine, sequences

pytestmark = pytest.mark.engine

(PROMPT,), (FORCED,) = sequences(2500), sequences(48, seed=1)
# The checkpoint is at the last block boundary, which for any block size is at 2496 or before.
NEW_ENDING = [*PROMPT[:2497], 1, 2, 3]


def answer(prompt):
    return ("answer", {"prompt": prompt, "new": len(FORCED), "forced": FORCED})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A GPU runs half precision, which is what takes the tensor cores."""
    root, dtype = tmp_path_factory.mktemp("gdn"), "bfloat16" if ON_GPU else "float32"
    folder = write_random_checkpoint(root / "model", text_config("tiny"))
    forget = ("set_flags", {"values": {}})
    calls = [answer(NEW_ENDING), forget, answer(PROMPT), ("paths_taken", {}), answer(NEW_ENDING)]
    environment = {"TRITON_CACHE_DIR": str(root / "triton")}
    results, _, _ = run_engine(
        folder, calls, environment=environment, dtype=dtype, max_num_batched_tokens=4096
    )
    return results, root / "triton"


def test_a_promised_checkpoint_never_written(run):
    (cold, _, _, (taken,), warm), _ = run
    layers = text_config("tiny")["num_hidden_layers"] * 3 // 4
    prefills = {path: count for step, path, count in taken if step == "GDN prefill"}
    assert prefills == {"corex.gdn_prefill": layers}, "the scheduler cut the prompt"
    assert cold["cached"] == 0 and warm["cached"] > 1000
    errors = (torch.tensor(warm["logprobs"]) - torch.tensor(cold["logprobs"])).abs()
    # In half precision a near tie can change one token's experts.
    assert errors.median() < 0.03 if ON_GPU else errors.max() < 1e-4


@pytest.mark.gpu
def test_no_stock_gdn_kernel_is_compiled(run):
    compiled = {path.stem for path in run[1].rglob("*.cubin")}
    assert compiled, "vLLM's sampler compiles some, so this is not Triton's cache"
    marks = "chunk_", "conv1d", "delta_rule", "post_conv", "l2norm", "layer_norm_fwd", "checkpoints"
    assert not {name for name in compiled if any(mark in name for mark in marks)}
