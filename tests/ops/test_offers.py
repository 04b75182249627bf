"""A vocabulary in parts must give the tokens that `sample` gives for whole rows."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corex_ops
from corex_ops import SamplingSettings, reference
from corex_ops.sampling import as_bits, split_arguments
from tests.ops.requests import MODEL_CARD, mixed_step, one_request
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_all_same, exact, kernels_of

VOCABULARY, COUNT = 248320, 64
INF, NAN = float("inf"), float("nan")
TOP_K = SamplingSettings._fields.index("top_k")
EACH_KIND = pytest.mark.parametrize(
    "settings",
    [SamplingSettings(0), MODEL_CARD, SamplingSettings(0.7, min_p=0.05, top_k=COUNT)],
    ids=["greedy", "card", "widest"],
)


def in_parts(arguments, parts, count=COUNT, ops=corex_ops):
    """The offers, and the outputs. A short row may have fewer parts."""
    logits, size = arguments["logits"], arguments["logits"].shape[1]
    rest = {name: arguments[name] for name in arguments.keys() - {"logits", "processed"}}
    of_offer, of_draw = split_arguments(rest)
    ends = pairwise([*range(0, size, -(-size // (32 * parts)) * 32), size])
    offers = [ops.offer_tokens(logits[:, a:b], a, size, count, **of_offer) for a, b in ends]
    return torch.stack(offers), ops.sample_offers(torch.stack(offers), size, **of_draw)


def assert_as_whole(arguments, parts, count=COUNT):
    """Returns the tokens by row."""
    settings = arguments["settings"].clone()
    top_k = settings[:, TOP_K]
    top_k[(top_k == 0) | (top_k > count)] = count
    marks = [{"seen": arguments["seen"].clone()} if "seen" in arguments else {} for _ in range(2)]
    expected = corex_ops.sample(**arguments | marks[0] | {"settings": settings})
    _, outputs = in_parts(arguments | marks[1], parts, count)
    assert_all_same([*outputs, *marks[1].values()], [*expected, *marks[0].values()])
    return outputs[3].tolist()


@given(
    dtype=DTYPES,
    layout=LAYOUTS,
    size=st.sampled_from([7, 70, 256, 1000, 2056, 5003]),
    parts=st.sampled_from([2, 3, 8]),
    count=st.sampled_from([1, 5, COUNT]),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=6),
    left_out=st.sets(st.sampled_from(["draft_logits", "rates"])),
    seed=st.integers(0, 999),
)
def test_mixed_batches(device, dtype, layout, size, parts, count, lengths, left_out, seed):
    make = Maker(device, dtype, layout)
    arguments = mixed_step(make, lengths, size, seed=seed)
    arguments |= {"rates": make.ints([0.75, 0.5, 0.5], torch.float32)} | dict.fromkeys(left_out)
    assert_as_whole(arguments, parts, count)
    wide = {name: exact(value) for name, value in arguments.items()}
    seen = {"seen": arguments["seen"].clone()}
    expected_offers, expected = in_parts(wide | seen, parts, count, reference)
    offers, outputs = in_parts(arguments, parts, count)
    torch.testing.assert_close(offers, expected_offers, rtol=1e-6, atol=0)
    assert_all_same([*outputs, arguments["seen"]], [*expected, seen["seen"]])


@pytest.mark.parametrize("parts", [2, 8])
def test_a_mixed_batch_of_the_whole_vocabulary(device, parts):
    """On a GPU the count of rows decides how each is shared out."""
    for requests in (1, 9, 70) if device.type == "cuda" else (3,):
        arguments = mixed_step(Maker(device, torch.bfloat16), [4] * requests, VOCABULARY)
        assert_as_whole(arguments, parts)


@EACH_KIND
@pytest.mark.parametrize("parts", [2, 8])
def test_rows_of_every_shape(device, settings, parts):
    """Flat, peaked, with few distinct values, all equal, and with the best in one part."""
    normal = Maker(device, torch.float32)(VOCABULARY if device.type == "cuda" else 40008)
    rows = normal, normal * 4, normal + 100, normal * 0, normal.sort().values
    logits = torch.stack(rows).bfloat16().repeat(4, 1)
    arguments = one_request(logits, settings)
    for static_inputs in False, True:
        assert_as_whole(arguments | {"static_inputs": static_inputs}, parts)


@EACH_KIND
@pytest.mark.parametrize("presence", [1.5, 50, -3])
@pytest.mark.parametrize("seen", [100, 3000])
def test_penalties_on_more_tokens_than_are_offered(device, settings, presence, seen):
    logits = Maker(device, torch.bfloat16)(1, 40000, scale=2)
    counts = torch.zeros_like(logits, dtype=torch.int32).scatter(1, logits.topk(seen).indices, 1)
    arguments = one_request(logits.expand(8, -1), settings._replace(presence=presence))
    assert_as_whole(arguments | {"counts": counts, "seen": as_bits(counts > 0)}, 2)


def test_ties_between_parts_go_to_the_lowest_ids(device, dtype):
    logits = torch.zeros(200, 4096, dtype=dtype, device=device)
    logits[:, [5, 1023, 1024, 2048, 4095]] = 1
    tokens = assert_as_whole(one_request(logits, SamplingSettings(top_k=3)), 4)
    assert set(tokens) == {5, 1023, 1024}


@EACH_KIND
def test_nan_is_never_drawn_and_infinity_always(device, dtype, settings):
    logits = Maker(device, dtype)(5, 3072)
    logits[0], logits[1], logits[2], logits[4, :2048] = NAN, -INF, NAN, NAN
    logits[2, 1234], logits[3, 2077], logits[3, 5] = -60000, INF, NAN
    *fixed, last = assert_as_whole(one_request(logits, settings), 3)
    assert fixed == [0, 0, 1234, 2077] and last >= 2048


@EACH_KIND
@pytest.mark.parametrize("stops_yield", [0, 1])
def test_a_stop_token_yields_only_if_no_part_has_another(device, settings, stops_yield):
    make = Maker(device, torch.bfloat16)
    logits, is_open = make(3, 1024), torch.zeros(3, 1024, dtype=torch.bool, device=device)
    logits[:, 700] = 100
    is_open[:, 700] = is_open[1, 3] = is_open[2, 0] = True
    settings = settings._replace(min_length=9, stops=2, stops_yield=stops_yield)
    arguments = one_request(logits, settings)
    arguments |= {"bitmask": as_bits(is_open), "stops": make.ints([[0, 700]])}
    expected = [700 * stops_yield, 3, 700 * stops_yield]
    assert assert_as_whole(arguments, 2) == expected
    assert in_parts(arguments, 2, ops=reference)[1][3].tolist() == expected


def test_padding_gets_no_tokens(device):
    arguments = mixed_step(Maker(device, torch.bfloat16), [2, 0, 3, 2, 4], 1000)
    arguments["slots"][2] = -1
    arguments["starts"][-1] -= 2
    assert_as_whole(arguments, 2)


def test_any_offers_give_tokens_in_range(device):
    ids = torch.tensor([7, 7, 7, 100, 1e9, -1e9, NAN, INF], device=device)
    offers = torch.stack([torch.ones_like(ids), ids], 1).expand(4, 50, -1, -1)
    arguments = one_request(offers[0], MODEL_CARD)
    del arguments["logits"]
    assert corex_ops.sample_offers(offers, 100, **arguments)[3].tolist() == [7] * 50


@pytest.mark.gpu
@pytest.mark.profiled
def test_a_step_without_drafts_is_three_kernels():
    arguments = one_request(Maker("cuda", torch.bfloat16)(4, VOCABULARY), MODEL_CARD)
    names = kernels_of(lambda: in_parts(arguments, 1))
    assert [names.count(name) for name in ("scan_kernel", "draw_kernel", "run_tasks")] == [1] * 3
