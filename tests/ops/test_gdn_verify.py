"""`gdn_verify`: drafts, and the rollback of those that were rejected."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from tests.ops.cases import draft_arguments
from tests.ops.test_gdn_prefill import PER_TOKEN, POOLS, with_own_pools
from tests.tensors import DTYPES, LAYOUTS, ROUNDING, Maker, assert_all_same, assert_close

WEIGHTS = "conv_weight", "a_log", "dt_bias", "norm_weight", "eps"
SIZES = st.sampled_from([(128, 128, 4), (128, 128, 4), (128, 128, 2), (22, 38, 4), (16, 8, 1)])


def tokens_of(gdn, span):
    return {name: gdn[name][span] for name in PER_TOKEN}


def plain_decoding(gdn, inputs, history, state):
    """The outputs of one sequence, a `gdn_decode` for each token. It advances the two states."""
    weights, pools = {name: gdn[name] for name in WEIGHTS}, {"conv_state": history, "state": state}
    steps = (tokens_of(inputs, slice(t, t + 1)) for t in range(len(inputs["qkv"])))
    return torch.cat([corex_ops.gdn_decode(**step, **weights, **pools) for step in steps])


def assert_alike(actual, expected, dtype):
    """A rounding of the convolution that falls the other way moves a whole head a little."""
    error = (actual.double() - expected.double()).norm()
    assert error <= ROUNDING[dtype] * expected.double().norm()


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=5),
    st.integers(1, 3),
    SIZES,
    DTYPES,
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    LAYOUTS,
)
@example([4, 4, 1, 3], 2, (128, 128, 4), torch.bfloat16, torch.float32, "dense")
@example([6, 5, 1], 2, (128, 128, 4), torch.bfloat16, torch.float32, "dense")
@example([17, 7, 16, 1, 12], 2, (128, 128, 4), torch.bfloat16, torch.float32, "dense")
@example([2, 4], 9, (128, 128, 4), torch.float16, torch.float32, "padded")
def test_drafts_are_decode_steps(device, ops, lengths, repeats, sizes, dtype, state, layout):
    shape = dict(zip(("key_size", "value_size", "taps"), sizes, strict=True))
    gdn = draft_arguments(
        Maker(device, dtype, layout),
        lengths,
        max(*lengths, 4),
        heads=2 * repeats,
        state=state,
        **shape,
    )
    before, history = with_own_pools(gdn), shape["taps"] - 1
    coarsest = max(dtype, state, key=ROUNDING.get)
    out = ops.gdn_verify(**gdn)
    untouched = torch.ones(len(gdn["state"]), dtype=torch.bool)
    for b, (slots, accepted) in enumerate(
        zip(gdn["slots"].tolist(), gdn["accepted"].tolist(), strict=True)
    ):
        window = before["conv_state"][slots[0], None, :, accepted - 1 :][..., :history].clone()
        current = before["state"][slots[accepted - 1], None].clone()
        for t, token in enumerate(range(*gdn["starts"][b : b + 2].tolist())):
            expected = plain_decoding(gdn, tokens_of(gdn, slice(token, token + 1)), window, current)
            assert_alike(out[token], expected[0], coarsest)
            assert_alike(gdn["state"][slots[t]], current[0], coarsest)
            assert torch.equal(gdn["conv_state"][slots[0], :, t : t + history], window[0])
            untouched[slots[t]] = False
    assert_all_same(*([side[name][untouched] for name in POOLS] for side in (gdn, before)))


@pytest.mark.parametrize("size", [128, 8])
def test_rejected_drafts(device, ops, size):
    """With k = q, a full write and an empty state, the state's row sum shows the value."""
    make = Maker(device, torch.float32)
    gdn = draft_arguments(make, [3], 3, key_heads=1, heads=1, key_size=size, value_size=size)
    gdn["conv_weight"][:] = make.ints([1, 10, 100, 1000])
    gdn["conv_state"][:] = make.ints([1, 2, 3, -77, -77])
    gdn["qkv"][:] = make.ints([4, 5, 6])[:, None]
    gdn["b"].fill_(100), gdn["state"].zero_(), gdn["accepted"].fill_(1)
    ops.gdn_verify(**gdn)
    gdn |= tokens_of(gdn, slice(1)) | {"starts": make.ints([0, 1]), "accepted": make.ints([2])}
    gdn["qkv"].fill_(9)
    ops.gdn_verify(**gdn)
    value = gdn["state"][gdn["slots"][0, 0], 0].sum(1) / size**0.5
    assert_close(value, F.silu(torch.full_like(value, 9543)))


def test_accepted_counts_at_the_edges(device, ops):
    make = Maker(device, torch.float32)
    gdn = draft_arguments(make, [3, 3, 3], 3) | {"accepted": make.ints([1, 1, 1])}
    first = gdn["slots"][:, 0]
    histories, states = gdn["conv_state"][first, :, :3].clone(), gdn["state"][first].clone()
    ops.gdn_verify(**gdn)
    step = {name: make(3, *gdn[name].shape[1:]) for name in PER_TOKEN}
    batch = {"starts": make.ints([0, 1, 2, 3]), "accepted": make.ints([0, 1, 3])}
    out = ops.gdn_verify(**gdn | step | batch)
    for b, kept in enumerate([1, 1, 3]):
        own = histories[b : b + 1], states[b : b + 1]
        plain_decoding(gdn, tokens_of(gdn, slice(3 * b, 3 * b + kept)), *own)
        assert_close(out[b : b + 1], plain_decoding(gdn, tokens_of(step, slice(b, b + 1)), *own))
    assert_close(gdn["state"][first], states)
    assert torch.equal(gdn["conv_state"][first, :, :3], histories)


def test_graph_padding_gives_zeros(device, dtype, ops):
    gdn = draft_arguments(Maker(device, dtype), [2, 2, 2, 2], 2)
    gdn["slots"][1], gdn["slots"][3], gdn["starts"][4] = -1, 0, 6
    gdn["qkv"][2:4], gdn["qkv"][6:] = float("nan"), float("nan")
    null = [gdn[name][0].clone() for name in POOLS]
    out = ops.gdn_verify(**gdn)
    assert out.isfinite().all() and out[:2].any() and out[4:6].any()
    assert not out[2:4].any() and not out[6:].any()
    assert_all_same([gdn[name][0] for name in POOLS], null)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("accepted", [3, 1], "accepted holds 3"),
        ("slots", [[4, 99], [2, 1]], "slots holds 99"),
        ("slots", [[4, 0], [2, 1]], "accepted holds 2, whose slot is padding"),
        ("starts", [0, 3, 4], "starts gives a sequence 3 tokens"),
    ],
)
def test_a_wrong_batch_changes_no_state(device, name, values, message):
    make = Maker(device, torch.bfloat16)
    gdn = draft_arguments(make, [2, 2], 2) | {name: make.ints(values)}
    before = with_own_pools(gdn)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=message):
            corex_ops.gdn_verify(**gdn)
    else:
        out = corex_ops.gdn_verify(**gdn)
        assert out[:2].isnan().all() and out[3].isfinite().all()
    assert_all_same(*([side[name][3:] for name in POOLS] for side in (gdn, before)))


def test_the_convolution_needs_room_for_the_drafts():
    gdn = draft_arguments(Maker("cpu", torch.float32), [2], 2)
    with pytest.raises(ValueError, match=r"conv_state has shape .* W\+S-2=4"):
        corex_ops.gdn_verify(**gdn | {"conv_state": gdn["conv_state"][:, :, :3]})
