"""`gdn_replay` and `gdn_settle`: a state and a ring stand for the state of plain decoding."""

import random
from itertools import accumulate

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from corex_ops.planner import has_tensor_cores
from tests.ops.cases import gdn_arguments, ring_arguments
from tests.ops.test_gdn_prefill import PER_TOKEN, assert_rows_close, prefill
from tests.ops.test_gdn_verify import SIZES, WEIGHTS, assert_alike, plain_decoding, tokens_of
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_all_same, assert_close, exact, kernels_of

RING = "writes", "keys", "decays", "counts"
POOLS = "conv_state", "state", *RING
NAN = float("nan")


def replay_arguments(make, count, entries, most=None, **sizes):
    """Sequences after the null slot, of a token each, or of `most` with their drafts."""
    gdn = gdn_arguments(make, count * (most or 1), count + 1, **sizes)
    gdn |= ring_arguments(make, gdn["state"], entries, most or 1)
    # As an engine has them: a column of its block table.
    table = make.ints([[slot, -1, -1] for slot in range(count, 0, -1)])
    gdn |= {"slots": table[:, 0], "null_slot": 0}
    if not most:
        return gdn
    slots, channels, history = gdn["conv_state"].shape
    return gdn | {
        "conv_state": make(slots, history + most - 1, channels).transpose(1, 2),
        "starts": make.ints(list(range(0, count * most + 1, most))),
        "accepted": make.ints([1] * count),
    }


def emptied(gdn):
    """What lies in an empty ring must not matter."""
    for name in RING:
        gdn[name].fill_(0 if name == "counts" else NAN)
    return gdn


def settle(gdn, ops=corex_ops, **options):
    ops.gdn_settle(**{name: gdn[name] for name in ("state", *RING, "slots", "null_slot")} | options)


def copies(gdn, slots=slice(None)):
    return [gdn[name][slots].clone() for name in POOLS]


@given(
    st.integers(1, 3),
    st.sampled_from([(8, None), (16, None), (3, None), (16, 4), (4, 4), (16, 9), (20, 2)]),
    st.integers(1, 3),
    SIZES,
    DTYPES,
    LAYOUTS,
    st.integers(0, 99),
)
@example(3, (8, None), 2, (128, 128, 4), torch.bfloat16, "dense", 0)
@example(2, (16, None), 3, (128, 128, 4), torch.float32, "dense", 0)
@example(3, (16, 4), 3, (128, 128, 4), torch.float16, "dense", 0)
@example(2, (16, 4), 2, (128, 128, 4), torch.bfloat16, "dense", 1)
@example(3, (16, 8), 2, (128, 128, 4), torch.bfloat16, "dense", 2)
@example(3, (16, 16), 2, (128, 128, 4), torch.float32, "dense", 3)
@example(1, (16, 4), 1, (128, 128, 4), torch.bfloat16, "padded", 0)
@example(2, (13, 11), 9, (128, 128, 4), torch.float32, "dense", 0)
def test_steps_are_plain_decoding(device, ops, count, ring, repeats, sizes, dtype, layout, seed):
    make, chance, (entries, most) = Maker(device, dtype, layout), random.Random(seed), ring
    shape = dict(zip(("key_size", "value_size", "taps"), sizes, strict=True))
    gdn = emptied(replay_arguments(make, count, entries, most, key_heads=1, heads=repeats, **shape))
    slots, null = gdn["slots"].tolist(), copies(gdn, 0)
    plain = [
        (gdn["conv_state"][slot, None, :, : sizes[2] - 1].clone(), gdn["state"][slot, None].clone())
        for slot in slots
    ]
    steps = 2 + (8 if most else entries)
    for step in range(steps):
        lengths = [chance.randint(1, most or 1) for _ in slots]
        accepted = [1 if step == steps - 1 else chance.randint(1, n) for n in lengths]
        starts = [0, *accumulate(lengths)]
        gdn |= {name: make(starts[-1], *gdn[name].shape[1:]) for name in PER_TOKEN}
        out = ops.gdn_replay(**gdn | ({"starts": make.ints(starts)} if most else {}))
        for first, length, kept, pools in zip(starts, lengths, accepted, plain, strict=False):
            own, trial = slice(first, first + length), (pool.clone() for pool in pools)
            assert_alike(out[own], plain_decoding(gdn, tokens_of(gdn, own), *trial), dtype)
            plain_decoding(gdn, tokens_of(gdn, slice(first, first + kept)), *pools)
        gdn |= {"accepted": make.ints(accepted)} if most else {}
    settle(gdn, ops)
    for slot, (history, state) in zip(slots, plain, strict=True):
        assert_alike(gdn["state"][slot], state[0], dtype)
        assert torch.equal(gdn["conv_state"][slot, :, : sizes[2] - 1], history[0])
    assert not gdn["counts"].any()
    assert_all_same(copies(gdn, 0), null)


def test_rounding_does_not_build_up(device):
    """With decays near one, the state still holds what the first steps wrote."""
    make, steps = Maker(device, torch.float32), 3000
    gdn = emptied(replay_arguments(make, 1, 8, key_heads=1, heads=1))
    gdn["a_log"].fill_(-9)
    prompt = {name: make(steps, *gdn[name].shape[1:]) for name in PER_TOKEN}
    prompt["b"] -= 3
    wide = {name: exact((gdn | prompt)[name]) for name in (*PER_TOKEN, *WEIGHTS, *POOLS[:2])}
    history, state = (gdn[name][1:].clone() for name in POOLS[:2])
    truth, plain = torch.empty_like(wide["gate"]), plain_decoding(gdn, prompt, history, state)
    reference.gdn_prefill(truth, **wide, slots=gdn["slots"], starts=make.ints([0, steps]))
    outs = [corex_ops.gdn_replay(**gdn | tokens_of(prompt, slice(t, t + 1))) for t in range(steps)]
    settle(gdn)
    # Both ops have the same decays, whose own rounding is most of their distance from float64.
    assert_alike(torch.cat(outs)[-100:], plain[-100:], torch.float32)
    assert_alike(gdn["state"][1:], state, torch.float32)
    assert (torch.cat(outs) - truth).norm() < 1e-4 * truth.norm()


@pytest.mark.parametrize(
    ("entries", "most", "writing"),
    [(8, None, [8, 16]), (16, 4, [5, 10, 15])],
    ids=["one", "drafts"],
)
def test_the_state_is_written_only_when_a_step_would_not_fit(device, ops, entries, most, writing):
    gdn = emptied(replay_arguments(Maker(device, torch.bfloat16), 2, entries, most))
    for step in range(18):
        before = gdn["state"].clone()
        ops.gdn_replay(**gdn)
        assert torch.equal(gdn["state"], before) == (step not in writing)
        if most:
            gdn["accepted"].fill_(3)


@pytest.mark.parametrize("most", [None, 4, 6, 8, 16])
def test_against_float64_from_rings_of_every_length(device, most):
    make = Maker(device, torch.float32)
    gdn = replay_arguments(make, 70, 16 if most else 8, most)
    if most:
        gdn["accepted"] = make.ids(most + 1, 70)
    wide = {name: exact(value) for name, value in gdn.items()} | {"counts": gdn["counts"].clone()}
    assert_close(corex_ops.gdn_replay(**gdn), reference.gdn_replay(**wide), scale=4)
    for name in POOLS:
        assert_close(gdn[name], wide[name], torch.float32)


@pytest.mark.parametrize(("most", "kept"), [(4, 2), (11, 6)])
def test_a_rejected_draft_leaves_no_trace(device, dtype, ops, most, kept):
    def after(draft):
        gdn = emptied(replay_arguments(Maker(device, dtype), 1, 16, most))
        step = {name: gdn[name].clone() for name in PER_TOKEN}
        for name in PER_TOKEN:
            step[name][kept:] = draft
        first = ops.gdn_replay(**gdn | step)[:kept]
        return first, ops.gdn_replay(**gdn | {"accepted": gdn["accepted"] + kept - 1})

    assert_all_same(after(NAN), after(1.0))


@pytest.mark.parametrize("most", [None, 2])
def test_graph_padding_gives_zeros(device, dtype, ops, most):
    gdn, size = replay_arguments(Maker(device, dtype), 4, 8, most), most or 1
    gdn["slots"][1], gdn["slots"][3] = -1, 0
    gdn["qkv"].unflatten(0, (4, size))[1::2] = NAN
    if most:
        gdn["starts"][4] = 6
    before = copies(gdn, [0, 1, 3])
    out = ops.gdn_replay(**gdn).unflatten(0, (4, size))
    assert out.isfinite().all() and out[0].any() and out[2].any() and not out[1::2].any()
    assert_all_same(copies(gdn, [0, 1, 3]), before)


@pytest.mark.parametrize("starts", [[3, 5, 6, 7], [2, 2, 4, 4], [5, 5, 5, 5]])
def test_tokens_outside_the_sequences_give_zeros(device, dtype, starts):
    make = Maker(device, dtype)
    gdn = replay_arguments(make, 3, 8, 4) | {"starts": make.ints(starts)}
    torch.full_like(gdn["gate"], NAN)  # The output is likely to get this memory.
    written = corex_ops.gdn_replay(**gdn).flatten(1).any(1)
    assert written.tolist() == [starts[0] <= token < starts[-1] for token in range(12)]


@pytest.mark.gpu
@pytest.mark.parametrize("most", [None, 3])
def test_a_bad_slot_gives_nan(most):
    gdn = replay_arguments(Maker("cuda", torch.bfloat16), 3, 8, most)
    gdn["slots"][1] = 4
    out = corex_ops.gdn_replay(**gdn).view(3, -1)
    assert out[1].isnan().all() and out[::2].isfinite().all()


def test_a_reused_slot_and_a_checkpoint_lose_their_rings(device, ops):
    make = Maker(device, torch.bfloat16)
    gdn = replay_arguments(make, 5, 8, 2) | {"slots": make.ints([1, 2, 0])}
    gdn["counts"].fill_(5)
    gdn["counts"][2:4] = 1 << 30  # Another layer's bytes.
    state = gdn["state"].clone()
    has_state = make.ints([1, 0, 1], torch.bool)
    settle(gdn, ops, has_state=has_state, checkpoint_slots=make.ints([0, 3, 4]))
    assert gdn["counts"].flatten(1).amax(1).tolist() == [5, 0, 0, 0, 5, 5]
    assert (gdn["state"] != state).flatten(1).any(1).tolist() == [False, True, *[False] * 4]


@pytest.mark.parametrize("lengths", [[150], [5], [0], [1, 70, 0]])
@pytest.mark.parametrize("has_state", [True, False])
def test_a_prefill_settles_the_rings_that_it_is_given(device, dtype, ops, lengths, has_state):
    make, count = Maker(device, dtype), len(lengths)
    gdn = gdn_arguments(make, sum(lengths) + 2, 5, 1, 3)
    gdn |= ring_arguments(make, gdn["state"], 16, 3)
    gdn["counts"][1, :, 0] = make.ints([16, 0, 5])
    batch = {
        "slots": make.ints([1, 2, 3][:count]),
        "has_state": make.ints([has_state] * count, torch.bool),
        "checkpoint_slots": make.ints([4 if length > 64 else -1 for length in lengths]),
        "null_slot": 0,
    }
    gdn |= batch | {
        "starts": make.ints([0, *accumulate(lengths)]),
        "checkpoint_offsets": make.ints([64] * count),
    }
    apart = gdn | dict(zip(POOLS, copies(gdn), strict=True))
    fed = batch["slots"] * make.ints([length > 0 for length in lengths])
    settle(apart, reference, **batch | {"slots": fed})
    expected = prefill({name: apart[name] for name in apart if name not in RING}, ops)
    coarse = torch.float16 if dtype == torch.float32 else dtype  # Two settlings round apart.
    assert_rows_close(prefill(gdn, ops), expected, coarse)
    assert_rows_close(gdn["state"], apart["state"], coarse)
    assert torch.equal(gdn["counts"], apart["counts"])


def test_a_prefill_takes_a_whole_ring_or_none():
    gdn = replay_arguments(Maker("cpu", torch.bfloat16), 2, 8)
    with pytest.raises(ValueError, match="expected all or none"):
        prefill(gdn | {"keys": None})


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("counts", lambda counts: counts + 9, "counts holds 9; expected 0 to L=8"),
        ("counts", lambda counts: counts - 1, "counts holds -1"),
        ("counts", lambda counts: counts.repeat(1, 1, 5), "counts has 10 columns"),
        ("accepted", lambda accepted: accepted + 2, "accepted holds 3"),
        ("accepted", lambda _: None, "one of starts and accepted is None"),
        ("starts", lambda starts: starts + (starts == 2), "starts gives a sequence 3 tokens"),
        ("state", torch.Tensor.bfloat16, "state is not float32"),
        ("keys", torch.Tensor.float, "keys and qkv differ in dtype"),
    ],
)
def test_wrong_arguments(name, edit, message):
    gdn = emptied(replay_arguments(Maker("cpu", torch.bfloat16), 2, 8, 2))
    with pytest.raises(ValueError, match=message):
        corex_ops.gdn_replay(**gdn | {name: edit(gdn[name])})


@pytest.mark.gpu
@pytest.mark.parametrize("count", [-(1 << 30), 1 << 30])
def test_a_bad_count_stays_within_its_slot(count):
    gdn = replay_arguments(Maker("cuda", torch.bfloat16), 3, 8)
    gdn["slots"][::2], gdn["counts"][2] = 0, count
    before = copies(gdn, [0, 1, 3])
    corex_ops.gdn_replay(**gdn)
    assert_all_same(copies(gdn, [0, 1, 3]), before)


@pytest.mark.parametrize("most", [None, 4])
def test_pools_that_share_pages(device, dtype, most):
    """As vLLM lays them out, with q, k, v and the gate in one projection's output."""
    gdn = replay_arguments(Maker(device, dtype), 3, 16 if most else 8, most)
    pages, paged, used = torch.zeros(4, 1 << 19, dtype=torch.uint8, device=device), dict(gdn), 0
    for name in POOLS:
        pool = gdn[name].mT if name in ("conv_state", "counts") else gdn[name]
        size = pool[0].numel() * pool.element_size()
        part = pages[:, used : used + size].view(pool.dtype).view(pool.shape).copy_(pool)
        paged[name], used = part if pool is gdn[name] else part.mT, used + size
    projected, channels = torch.cat([gdn["qkv"], gdn["gate"].flatten(1)], 1), gdn["qkv"].shape[1]
    paged["qkv"], paged["gate"] = (
        projected[:, :channels],
        projected[:, channels:].unflatten(1, (4, -1)),
    )
    outs = [corex_ops.gdn_replay(**side) for side in (paged, gdn)]
    assert_all_same([outs[0], *copies(paged)], [outs[1], *copies(gdn)])


@pytest.mark.gpu
@pytest.mark.profiled
@pytest.mark.parametrize("most", [None, 4])
def test_the_tuned_kernel_runs(most):
    gdn = replay_arguments(Maker("cuda", torch.bfloat16), 3, 16 if most else 8, most)
    launched = kernels_of(lambda: corex_ops.gdn_replay(**gdn))
    assert ("replay_kernel" in launched) == has_tensor_cores(gdn["qkv"].device, torch.bfloat16)
