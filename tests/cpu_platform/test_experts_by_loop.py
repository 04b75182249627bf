import math

import pytest
import torch

from corex_ops.reference.experts import experts_by_loop

EXPERTS, HIDDEN, WIDTH = 7, 50, 13


@pytest.fixture
def matrices():
    torch.manual_seed(0)
    return torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / 7, torch.randn(EXPERTS, HIDDEN, WIDTH) / 4


def test_matches_a_sum_by_token_and_skips_negative_ids(matrices):
    w13, w2 = matrices
    ids = torch.tensor([[3, -1, 5], [-1, -1, -1], [6, 0, 3], [2, 2, 1]], dtype=torch.int32)
    weights = torch.rand(4, 3).masked_fill(ids < 0, math.nan)
    x = torch.randn(4, HIDDEN)
    expected = torch.zeros(4, HIDDEN)
    for token, choice in (ids >= 0).nonzero().tolist():
        expert = ids[token, choice]
        gate, up = w13[expert, :WIDTH] @ x[token], w13[expert, WIDTH:] @ x[token]
        expected[token] += weights[token, choice] * (w2[expert] @ (gate * gate.sigmoid() * up))
    torch.testing.assert_close(experts_by_loop(x, w13, w2, ids, weights), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [0, 2])
def test_keeps_shape_and_dtype(matrices, dtype, tokens):
    x, ids = torch.ones(tokens, HIDDEN, dtype=dtype), torch.zeros(tokens, 1, dtype=torch.int64)
    output = experts_by_loop(x, *(w.to(dtype) for w in matrices), ids, torch.ones(tokens, 1))
    assert (output.shape, output.dtype) == (x.shape, dtype)


def test_an_id_past_the_last_expert_is_an_error(matrices):
    with pytest.raises(ValueError, match="ids holds 7"):
        experts_by_loop(torch.ones(1, HIDDEN), *matrices, torch.tensor([[7]]), torch.ones(1, 1))
