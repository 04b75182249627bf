"""The cheap draft head against the whole one, on trained weights and on awkward ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from model_patches import paths
from model_patches.blocks.draft_head import DraftHead
from tests.tensors import Maker


def test_it_keeps_the_accepted_drafts(device, trained):
    from tests.training import held_out_drafting

    states, weight, accepted, _ = held_out_drafting(trained)
    x, weight = states.to(device).bfloat16(), weight.to(device).bfloat16()
    before = paths.taken.copy()
    cheap = torch.cat([DraftHead(weight).best_tokens(run, weight)[0] for run in x.split(512)])
    assert all("[int4]" in name for _, name in paths.taken - before)
    hits = (x.double() @ weight.double().T).argmax(1).cpu() == accepted
    assert 0.3 < hits.float().mean() < 0.98, "acceptance must be mixed"
    assert (cheap.cpu() == accepted)[hits].sum() >= 0.99 * hits.sum()


@given(st.integers(1, 5000), st.sampled_from([0, 50]), st.integers(1, 9))
def test_no_token_is_dropped(device, count, shared, tokens):
    """A row is the best for itself, even if all rows have far more than that in common."""
    make = Maker(device, torch.float32)
    rows, ids = make(count, 128).sign(), make.ids(count, tokens, dtype=torch.int64)
    ids[0], weight = count - 1, rows + shared * make(128)
    assert DraftHead(weight).best_tokens(rows[ids], weight)[0].tolist() == ids.tolist()


def test_the_copy_follows_new_weights_in_place(device):
    make = Maker(device, torch.bfloat16)
    weight = make(9000, 128)
    head = DraftHead(weight)
    ids = torch.arange(0, 9000, 300, device=device)
    weight.copy_(weight.flip(0))
    assert (head.best_tokens(weight[ids], weight)[0] != ids).any()
    head.follow(weight)
    assert head.best_tokens(weight[ids], weight)[0].tolist() == ids.tolist()


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_state_with_no_best_token_still_drafts_one(device, value):
    weight = Maker(device, torch.bfloat16)(300, 128)
    (token,), _ = DraftHead(weight).best_tokens(weight.new_full((1, 128), value), weight)
    assert 0 <= token < 300
