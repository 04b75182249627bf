from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.cases import conv_arguments, delta_rule_arguments, gdn_arguments
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits, exact

HEAD_SIZES = st.just((128, 128)) | st.tuples(st.integers(1, 70), st.integers(1, 40))
LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=4)
NAN = float("nan")


def exact_copy(arguments):
    return dict(zip(arguments, exact(list(arguments.values())), strict=True))


def coarsest(*dtypes):
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def ragged_batch(make, lengths):
    """The second sequence is padding, every third is new, and two tokens belong to none."""
    return {
        "slots": make.ints([0 if b == 1 else len(lengths) - b for b in range(len(lengths))]),
        "starts": make.ints([0, *accumulate(lengths)], dtype=torch.int64),
        "has_state": make.ints([b % 3 != 2 for b in range(len(lengths))], dtype=torch.bool),
        "null_slot": 0,
    }


@given(LENGTHS, st.integers(1, 600), st.integers(1, 6), DTYPES, DTYPES, LAYOUTS)
@example([37, 3, 2, 1, 20], 520, 4, torch.bfloat16, torch.bfloat16, "dense")
@example([1, 0, 17, 40], 8, 4, torch.float16, torch.float32, "dense")
def test_conv(device, lengths, channels, taps, dtype, state_type, layout):
    make = Maker(device, dtype, layout)
    arguments = {
        "x": make(sum(lengths) + 2, channels),
        "weight": make.matrix(channels, taps),
        "state": make(6, channels, taps - 1, dtype=state_type),
    } | ragged_batch(make, lengths)
    wide = exact_copy(arguments)
    assert_close(corex_ops.gdn_conv(**arguments), reference.gdn_conv(**wide))
    assert_same_bits(arguments["state"], wide["state"].to(state_type))


@given(LENGTHS, st.integers(1, 2), st.integers(1, 3), HEAD_SIZES, DTYPES, DTYPES, LAYOUTS)
@example([3], 1, 1, (1000, 3), torch.float32, torch.float32, "dense")
def test_delta_rule(device, lengths, key_heads, repeats, sizes, dtype, state_type, layout):
    make = Maker(device, dtype, layout)
    shapes = key_heads, key_heads * repeats, *sizes
    gdn = gdn_arguments(make, sum(lengths) + 2, 6, *shapes, state=state_type)
    arguments = delta_rule_arguments(gdn) | ragged_batch(make, lengths)
    wide = exact_copy(arguments)
    assert_close(corex_ops.gdn_delta_rule(**arguments), reference.gdn_delta_rule(**wide))
    assert_close(arguments["state"], wide["state"])


@given(
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 4),
    HEAD_SIZES,
    st.sampled_from([4, 4, 1, 5]),
    DTYPES,
    DTYPES,
    LAYOUTS,
)
@example(9, 16, 2, (128, 128), 4, torch.bfloat16, torch.float32, "dense")
@example(2, 2, 3, (128, 128), 4, torch.float16, torch.bfloat16, "padded")
@example(2, 1, 8, (128, 128), 4, torch.float32, torch.float16, "dense")
@example(2, 1, 9, (128, 128), 4, torch.bfloat16, torch.float32, "dense")
def test_decode(device, tokens, key_heads, repeats, sizes, taps, dtype, state_type, layout):
    make = Maker(device, dtype, layout)
    shapes = key_heads, key_heads * repeats, *sizes, taps
    gdn = gdn_arguments(make, tokens, tokens + 1, *shapes, state=state_type)
    slots = make.ints(list(range(tokens, 0, -1)))
    # The reference goes on from the rounded convolution, which test_conv checks.
    wide, history = exact_copy(gdn), gdn["conv_state"].clone()
    wide["qkv"] = exact(corex_ops.gdn_conv(gdn["qkv"], gdn["conv_weight"], history, slots))
    core = reference.gdn_delta_rule(**delta_rule_arguments(wide), slots=slots)
    expected = reference.gated_rms_norm(core, wide["gate"], wide["norm_weight"], 1e-6)

    assert_close(corex_ops.gdn_decode(**gdn, slots=slots), expected, scale=4)
    assert_same_bits(gdn["conv_state"], history)
    assert_close(gdn["state"], wide["state"], coarsest(dtype, state_type))


@pytest.mark.parametrize("size", [128, 20])
@pytest.mark.parametrize(("slots", "null_slot"), [([2, 0, -1, 0], 0), ([0, -1], -1), ([-1, 0], 0)])
def test_slot_zero_is_padding_in_vllm_and_live_elsewhere(device, ops, size, slots, null_slot):
    make = Maker(device, torch.bfloat16)
    gdn = gdn_arguments(make, len(slots), 3, key_size=size, value_size=size)
    expected = {name: gdn[name].clone() for name in ("conv_state", "state")}
    live = [slot for slot in slots[:1] if slot not in (-1, null_slot)]
    for name in ("qkv", "gate", "b", "a"):
        gdn[name][len(live) :] = NAN
    alone = gdn | {name: gdn[name][: len(live)] for name in ("qkv", "gate", "b", "a")} | expected
    first = ops.gdn_decode(**alone, slots=make.ints(live))
    assert torch.equal(expected["state"], gdn["state"]) == (not live)

    out = ops.gdn_decode(**gdn, slots=make.ints(slots), null_slot=null_slot)
    assert_close(out[: len(live)], first)
    assert not out[len(live) :].any()
    assert_same_bits(gdn["conv_state"], expected["conv_state"])
    assert_close(gdn["state"], expected["state"])


def prefill(ops, make, gdn, first, end, has_state):
    batch = {"starts": make.ints([0, end - first]), "has_state": make.ints([has_state], torch.bool)}
    part = gdn | {name: gdn[name][first:end] for name in ("qkv", "b", "a")}
    part["qkv"] = ops.gdn_conv(**conv_arguments(part), **batch)
    return ops.gdn_delta_rule(**delta_rule_arguments(part), **batch)


@pytest.mark.parametrize("tokens", [5, 1])
def test_a_recycled_slot(device, dtype, ops, tokens):
    results = []
    for filler, has_state in ((NAN, False), (0.0, True)):
        make = Maker(device, dtype)
        gdn = gdn_arguments(make, tokens, 1)
        gdn["state"].fill_(filler)
        gdn["conv_state"].fill_(filler)
        results.append(
            [prefill(ops, make, gdn, 0, tokens, has_state), gdn["state"], gdn["conv_state"]]
        )
    for recycled, fresh in zip(*results, strict=True):
        assert fresh.isfinite().all()
        assert_same_bits(recycled, fresh)


@pytest.mark.parametrize("cut", [1, 63, 64, 128])
def test_a_prefill_in_pieces(device, ops, cut):
    results = []
    for edges in ([0, 130], [0, cut, 130]):
        make = Maker(device, torch.bfloat16)
        gdn = gdn_arguments(make, 130, 1, key_heads=1, heads=2)
        outs = [prefill(ops, make, gdn, first, end, first > 0) for first, end in pairwise(edges)]
        results.append([torch.cat(outs), gdn["state"], gdn["conv_state"]])
    for whole, pieces in zip(*results, strict=True):
        assert_close(pieces, whole, torch.float32)


def test_a_short_piece_keeps_part_of_the_history(device, ops):
    history = torch.tensor([[[1.0, 2, 3]]], device=device)
    x, taps = (
        torch.tensor([[4.0], [5]], device=device),
        torch.tensor([[1.0, 10, 100, 1000]], device=device),
    )
    out = ops.gdn_conv(x, taps, history, starts=torch.tensor([0, 2], device=device))
    assert out.flatten().tolist() == [4321, 5432]
    assert history.flatten().tolist() == [3, 4, 5]


@pytest.mark.parametrize("size", [128, 24])
def test_fp16_overflows_before_the_norm(device, ops, size):
    gdn = gdn_arguments(Maker(device, torch.float16), 1, 1, 1, 1, size, size)
    for name in ("qkv", "state", "conv_weight", "dt_bias"):
        gdn[name].zero_()
    gdn["state"][..., 0] = 1e6
    gdn["qkv"][0, [0, size]] = 20  # e0 once it has length one
    gdn["conv_weight"][:, -1] = 1
    gdn["b"].fill_(-100)
    gdn["a"].fill_(-100)
    gdn["gate"].fill_(1)
    gdn["norm_weight"].fill_(1)
    out = ops.gdn_decode(**gdn)
    torch.testing.assert_close(out, torch.full_like(out, 0.7311), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "split", [lambda ba: ba.split(32, -1), lambda ba: (ba[:, ::2], ba[:, 1::2])]
)
def test_strided_gates(device, dtype, split):
    make = Maker(device, dtype)
    gdn = gdn_arguments(make, 3, 3, key_heads=16, heads=32)
    b, a = split(make(3, 64))
    states = {name: gdn[name].clone() for name in ("state", "conv_state")}
    expected = corex_ops.gdn_decode(**gdn | states | {"b": b.contiguous(), "a": a.contiguous()})
    assert_same_bits(corex_ops.gdn_decode(**gdn | {"b": b, "a": a}), expected)
    assert_same_bits(gdn["state"], states["state"])


@pytest.mark.large
@pytest.mark.parametrize("starts", [None, [0, 1]])
def test_a_large_padded_pool(device, starts):
    make, stride, size = Maker(device, torch.bfloat16), 540_672, 32 * 128 * 128
    gdn = delta_rule_arguments(gdn_arguments(make, 1, 1, key_heads=16, heads=32))
    pages = torch.empty(3973, stride, device=device)
    pool = pages[:, :size].unflatten(1, (32, 128, 128))
    pages[-2:] = 7
    pool[-1] = gdn["state"][0]
    batch = {"starts": starts and make.ints(starts)}
    out = corex_ops.gdn_delta_rule(**gdn | {"state": pool}, slots=make.ints([3972]), **batch)
    assert_same_bits(out, corex_ops.gdn_delta_rule(**gdn, **batch))
    assert_same_bits(pool[-1], gdn["state"][0])
    assert (pages[-2] == 7).all() and (pages[-1, size:] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 20])
def test_on_a_gpu_a_slot_outside_the_pool_gives_nan(size):
    make = Maker("cuda", torch.bfloat16)
    gdn = gdn_arguments(make, 1, 3, key_size=size, value_size=size)
    before = gdn["state"].clone()
    assert corex_ops.gdn_decode(**gdn, slots=make.ints([3])).isnan().all()
    assert_same_bits(gdn["state"], before)
