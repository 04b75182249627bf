import math

import pytest
import torch

from model_patches.engine.cpu_platform.sampling import apply_logit_bias, gumbel_sample

NEVER = -math.inf


def sample(logits, requests, temperatures, seeds, positions):
    state = map(torch.as_tensor, (requests, temperatures, seeds, positions))
    return gumbel_sample(logits, *state, True, False, False)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_draws_follow_the_softmax(temperature):
    draws, logits = 4000, torch.tensor([0.0, 1.0, NEVER, -1.0])
    tokens = sample(logits.expand(draws, 4), [0] * draws, [temperature], [1], range(draws))
    expected = (logits / temperature).softmax(0)
    standard_error = (expected * (1 - expected) / draws).sqrt()
    assert ((tokens.bincount(minlength=4) / draws - expected).abs() <= 4 * standard_error).all()


def test_a_seeded_draw_ignores_the_batch_and_the_state_row():
    logits = torch.zeros(3, 50000)
    logits[2, 17] = 0.01
    alone = sample(logits[:1], [0], [1.0], [-5], [9])
    batch = sample(logits, [1, 2, 0], [0.0, 1.0, 1.0], [3, 4, -5], [9, 9, 9])
    assert batch[1] == alone[0] != batch[0]
    assert batch[2] == 17


def test_high_seed_bits_and_positions_change_the_draw():
    seeds = [1, 1 + 2**32, 1 + 2**62, 1]
    tokens = sample(torch.zeros(4, 50000), range(4), [1.0] * 4, seeds, [0, 0, 0, 1])
    assert len(tokens.unique()) == 4


def biased(*, allowed=(), bias=None, stops=(), position=0, may_stop_early=False):
    """The logits [1, 2, 3, 4] of a request in state row 1, whose minimum length is 5."""

    def listed(values, dtype=torch.int32):
        rows = torch.full((2, 4), 3, dtype=dtype)
        rows[1, : len(values)] = torch.tensor(list(values), dtype=dtype)
        return torch.tensor([4, len(values)]), rows

    bias = bias or {}
    logits = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    num_stops, stop_ids = listed(stops)
    apply_logit_bias(
        logits,
        torch.tensor([1]),
        torch.tensor([position]),
        *listed(allowed),
        *listed(bias),
        listed(bias.values(), torch.float32)[1],
        torch.tensor([0, 5]),
        num_stops,
        torch.tensor([0, may_stop_early]),
        stop_ids,
        may_stop_early,
    )
    return logits[0].tolist()


def test_a_bias_does_not_revive_a_forbidden_token():
    assert biased() == [1, 2, 3, 4]
    assert biased(allowed=[2, 0], bias={0: 0.5, 1: 100.0}) == [1.5, NEVER, 3, NEVER]


def test_stop_tokens_wait_for_the_minimum_length():
    assert biased(stops=[1], position=3) == [1, NEVER, 3, 4]
    assert biased(stops=[1], position=4) == [1, 2, 3, 4]


def test_a_finished_grammar_may_stop_early():
    assert biased(allowed=[1], stops=[1], may_stop_early=True) == [NEVER, 2, NEVER, NEVER]
    assert biased(allowed=[1, 2], stops=[1], may_stop_early=True) == [NEVER, NEVER, 3, NEVER]
