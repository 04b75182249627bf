"""The hidden states that DFlash and EAGLE-3 read from between an MoE model's layers."""

import pytest
import torch

from model_patches.checkpoints import write_random_checkpoint
from tests.engine.harness import Truth, float32_config, run_engine, sequences

pytestmark = pytest.mark.engine

# With many tokens an MoE block also takes the next layer's norm, unless a drafter reads there.
PROMPTS, LAYERS = sequences(2, 70), [0, 2]


@pytest.mark.parametrize("side", ["plugin", "stock"])
def test_they_are_transformers(tmp_path, side):
    truth = Truth(write_random_checkpoint(tmp_path, float32_config()))
    calls = [("auxiliary_states", {"prompt": prompt, "layers": LAYERS}) for prompt in PROMPTS]
    results, (ops,), _ = run_engine(tmp_path, calls, side=side, dtype="float32", enforce_eager=True)
    assert ("corex.fused_moe" in ops) == (side == "plugin")
    for prompt, states in zip(PROMPTS, results, strict=True):
        expected = truth.hidden_states(prompt)[LAYERS]
        torch.testing.assert_close(torch.tensor(states), expected, rtol=1e-4, atol=1e-4)
