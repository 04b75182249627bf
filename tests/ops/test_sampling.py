"""`sample` against its reference in float64, and against the distributions that it must give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corex_ops
from corex_ops import SamplingSettings, pack_settings, reference
from corex_ops.sampling import as_bits
from tests.ops.requests import MODEL_CARD, mixed_step, one_request
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_all_same, exact, kernels_of

VOCABULARY = 248320
INF, NAN = float("inf"), float("nan")


def run(arguments, ops=corex_ops):
    """The outputs, then `seen` and `processed`."""
    written = {"processed": torch.zeros_like(arguments["logits"], dtype=torch.float32).contiguous()}
    if "seen" in arguments:
        written = {"seen": arguments["seen"].clone()} | written
    return *ops.sample(**arguments | written), *written.values()


def assert_as_reference(arguments):
    *integers, processed = run(arguments)
    *expected, kept = run({name: exact(value) for name, value in arguments.items()}, reference)
    torch.testing.assert_close(processed, kept, rtol=1e-6, atol=0)
    assert_all_same(integers, expected)
    # Without processed logits to write, most lanes leave early.
    assert_all_same(
        corex_ops.sample(**arguments | {"processed": None}, static_inputs=True), expected[:4]
    )


def kept_by(logits, settings):
    return run(one_request(logits, settings))[-1] > -INF


def assert_follows(tokens, probabilities):
    """Pearson's test at five standard deviations, with the rare tokens as one."""
    expected = probabilities.double().cpu() * len(tokens)
    found = tokens.cpu().bincount(minlength=len(expected)).double()
    assert not found[expected == 0].any()
    is_rare = expected < 10
    expected, found = (torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (expected, found))
    cells = (expected > 0).sum()
    assert ((found - expected) ** 2 / expected).nansum() < cells + 5 * (2 * cells) ** 0.5


@given(
    dtype=DTYPES,
    layout=LAYOUTS,
    size=st.sampled_from([1, 7, 250, 256, 1000, 2056, 5003]),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=6),
    acceptance=st.sampled_from(["greedy", "probabilistic", "synthetic", "synthetic, of drawn"]),
    seed=st.integers(0, 999),
)
def test_mixed_batches(device, dtype, layout, size, lengths, acceptance, seed):
    make = Maker(device, dtype, layout)
    arguments = mixed_step(make, lengths, size, seed=seed)
    if acceptance in ("greedy", "synthetic"):
        del arguments["draft_logits"]
    if "synthetic" in acceptance:
        arguments["rates"] = make.ints([0.75, 0.5, 0.5], torch.float32)
    if seed % 3 == 0:
        del arguments["seen"], arguments["counts"]
    assert_as_reference(arguments)


def test_a_mixed_batch_of_the_whole_vocabulary(device):
    assert_as_reference(mixed_step(Maker(device, torch.bfloat16), [4, 1, 2], VOCABULARY))


@pytest.mark.parametrize(
    "settings",
    [
        MODEL_CARD,
        SamplingSettings(temperature=0),
        SamplingSettings(top_p=0.9),
        SamplingSettings(top_k=400),
        SamplingSettings(top_k=30000, top_p=0.7, temperature=0.5),
        SamplingSettings(min_p=0.02),
    ],
    ids=["card", "greedy", "top-p", "top-k", "both", "min-p"],
)
def test_rows_of_every_shape(device, settings):
    """Flat, peaked, with few distinct values, all equal, and with the best tokens side by side."""
    size = VOCABULARY if device.type == "cuda" else 40008
    normal = Maker(device, torch.float32)(size)
    rows = normal, normal * 4, normal + 100, normal * 0, normal.sort(descending=True).values
    logits = torch.stack(rows).bfloat16()
    arguments = one_request(logits, settings)
    *_, tokens, processed = run(arguments)
    *_, expected, kept = run(arguments | {"logits": exact(logits)}, reference)
    # A rounded sum of this many terms may end one token sooner or later.
    assert ((processed > -INF) != (kept > -INF)).sum(1).max() <= (settings.top_p < 1)
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("presence", [1.5, 50, -3])
@pytest.mark.parametrize("seen", [10, 3000])
def test_penalties_on_the_best_tokens(device, presence, seen):
    """So many may have been seen that no short list holds those that could still win."""
    logits = Maker(device, torch.bfloat16)(1, 40000, scale=2)
    counts = torch.zeros_like(logits, dtype=torch.int32).scatter(1, logits.topk(seen).indices, 1)
    tables = {"counts": counts, "seen": as_bits(counts > 0)}
    for settings in MODEL_CARD, SamplingSettings(0), SamplingSettings(top_p=0.5):
        assert_as_reference(one_request(logits, settings._replace(presence=presence)) | tables)


@pytest.mark.parametrize("spread", [0.1, 3], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    "settings",
    [SamplingSettings(seed=1), SamplingSettings(0.7, top_p=0.8, top_k=150, min_p=0.001, seed=-2)],
    ids=["plain", "cut"],
)
def test_tokens_follow_the_distribution(device, settings, spread):
    row = Maker(device, torch.bfloat16)(304, scale=spread)
    p, order = (row.double() / settings.temperature).softmax(0).sort(descending=True, stable=True)
    p[settings.top_k or len(p) :] = 0
    p[p < settings.min_p * p[0]] = 0
    p[p.cumsum(0) - p >= settings.top_p * p.sum()] = 0
    tokens = corex_ops.sample(**one_request(row.expand(5000, -1), settings))[3]
    assert_follows(tokens, p.scatter(0, order, p / p.sum()))


def test_seeds_follow_the_distribution_too(device):
    row, count = Maker(device, torch.bfloat16)(40), 5000
    settings = pack_settings([SamplingSettings(seed=seed) for seed in range(count)], device)
    slots = torch.arange(count, device=device)
    tokens = corex_ops.sample(row.expand(count, -1), settings, slots, slots * 0)[3]
    assert_follows(tokens, row.double().softmax(0))


def drafted(target, drafts, settings, **more):
    """Verifies each row of `drafts`, with the same logits at every place."""
    (count, most), device = drafts.shape, target.device
    arguments = one_request(target.expand(count * (most + 1), -1), settings) | {
        "slots": torch.zeros(count, dtype=torch.int32, device=device),
        "starts": torch.arange(count + 1, device=device) * (most + 1),
        "token_ids": torch.nn.functional.pad(drafts, (1, 0)).flatten(),
    }
    return corex_ops.sample(**arguments, max_drafts=most, **more)


@pytest.mark.parametrize("is_drawn", [False, True], ids=["greedy", "probabilistic"])
def test_drafts_leave_the_distribution_alone(device, is_drawn):
    make, count = Maker(device, torch.bfloat16), 8000
    target = make(48, scale=1.5)
    proposal = (target + make(48))[:40]  # A drafter's vocabulary may be smaller.
    p = target.double().softmax(0)
    p[p.sort(descending=True, stable=True).indices[12:]] = 0
    p, q = p / p.sum(), (proposal.double() / 0.8).softmax(0)
    q = q if is_drawn else (p[:40] == p[:40].max()).double()
    drafts = q.multinomial(2 * count, True, generator=make.generator).view(count, 2)
    more = {"draft_logits": proposal.expand(1, 2, -1)} if is_drawn else {}
    settings = SamplingSettings(top_k=12, draft_temperature=0.8)
    tokens, sampled, rejected, _ = drafted(target, drafts, settings, **more)
    for place in range(3):
        assert_follows(tokens[sampled > place, place], p)
    rate = torch.minimum(p[:40], q).sum()
    assert_follows(sampled.long() - 1, torch.stack([1 - rate, rate - rate**2, rate**2]))
    assert torch.equal(tokens[sampled == 3, :2], drafts[sampled == 3])
    assert torch.equal(sampled + rejected, torch.full_like(sampled, 3))


@pytest.mark.parametrize("temperature", [0, 1])
def test_synthetic_acceptance_has_its_rates(device, temperature):
    target, rates = Maker(device, torch.bfloat16)(16), torch.tensor([0.8, 0.5], device=device)
    drafts = target.argmin().expand(4000, 2)
    tokens, sampled, *_ = drafted(target, drafts, SamplingSettings(temperature), rates=rates)
    assert_follows(sampled.long() - 1, torch.tensor([0.2, 0.4, 0.4]))
    assert torch.equal(tokens[:, 0] == drafts[:, 0], sampled > 1)


def test_a_seed_gives_the_same_text_with_and_without_drafts(device):
    """Each token's logits depend on the one before. The penalties must count the drafts."""
    size, length, ints = 24, 60, Maker(device, torch.bfloat16).ints
    model = Maker(device, torch.bfloat16)(size, size, scale=3)
    settings = pack_settings([MODEL_CARD._replace(frequency=0.25, seed=5)], device)

    def write(most):
        text, steps = [0], 0
        seen = torch.zeros(1, 1, dtype=torch.int32, device=device)
        while len(text) < length:
            fed = text[-1:]
            for _ in range(most):
                fed.append(int(model[fed[-1]].argmax()))
            tokens, sampled, *_ = corex_ops.sample(
                model[fed],
                settings,
                ints([0]),
                len(text) + torch.arange(most + 1, device=device),
                max_drafts=most,
                starts=ints([0, most + 1]),
                token_ids=ints(fed),
                counts=ints(text[1:]).bincount(minlength=size).int()[None],
                seen=seen,
            )
            text, steps = text + tokens[0, : sampled[0]].tolist(), steps + 1
        return text[:length], steps

    (plain, _), (with_drafts, steps) = write(0), write(3)
    assert with_drafts == plain and length / 4 < steps < length - 5


def test_ties_at_the_cut_go_to_the_lowest_ids(device, dtype):
    logits = torch.zeros(1, 4000, dtype=dtype, device=device)
    logits[0, 1::2] = -0.0
    logits[0, 3000] = 1
    for settings, count in [
        (SamplingSettings(top_k=5), 4),
        (SamplingSettings(top_k=2001), 2000),
        (SamplingSettings(top_p=0.5), 1999),
        (SamplingSettings(top_k=5, top_p=0.6), 2),
        (SamplingSettings(top_p=1e-9), 0),
    ]:
        assert kept_by(logits, settings).nonzero()[:, 1].tolist() == [*range(count), 3000]
    assert corex_ops.sample(**one_request(logits * 0, SamplingSettings(0)))[3] == 0


EVERY_KIND = pytest.mark.parametrize(
    "settings",
    [SamplingSettings(0), SamplingSettings(), MODEL_CARD, SamplingSettings(1e-40, 0.5, 0.1)],
    ids=["greedy", "plain", "card", "cold"],
)


@EVERY_KIND
def test_masks_that_leave_one_token_or_none(device, dtype, ops, settings):
    is_open = torch.zeros(3, 3000, dtype=torch.bool, device=device)
    is_open[0, 2999] = is_open[1, 31] = True
    arguments = one_request(Maker(device, dtype)(3, 3000), settings)
    assert ops.sample(**arguments, bitmask=as_bits(is_open))[3].tolist() == [2999, 31, 0]


@EVERY_KIND
def test_nan_is_never_drawn_and_infinity_always(device, dtype, ops, settings):
    logits = Maker(device, dtype)(5, 3000)
    logits[0], logits[1], logits[2] = NAN, -INF, NAN
    logits[2, 1234], logits[3, 77], logits[3, 5], logits[4, ::2] = -60000, INF, NAN, NAN
    *fixed, last = ops.sample(**one_request(logits, settings))[3].tolist()
    assert fixed == [0, 0, 1234, 77] and last in range(1, 3000, 2)


@pytest.mark.parametrize("stops_yield", [0, 1])
def test_a_grammar_that_leaves_only_a_stop_token(device, ops, stops_yield):
    make = Maker(device, torch.bfloat16)
    settings = SamplingSettings(min_length=9, stops=2, stops_yield=stops_yield)
    is_open = torch.zeros(2, 1000, dtype=torch.bool, device=device)
    is_open[:, 700] = is_open[1, 3] = True
    lists = {"bitmask": as_bits(is_open), "stops": make.ints([[5, 700]])}
    tokens = ops.sample(**one_request(make(2, 1000), settings), **lists)[3]
    assert tokens.tolist() == [700 * stops_yield, 3]


def test_padding_gets_no_tokens(device):
    arguments = mixed_step(Maker(device, torch.bfloat16), [2, 0, 3, 2, 4], 1000)
    arguments["slots"][2] = -1
    arguments["starts"][-1] -= 2
    arguments["token_ids"][3] = -1
    assert_as_reference(arguments)
    assert run(arguments)[1][1:3].tolist() == [0, 0]


def test_a_request_does_not_depend_on_its_batch(device):
    """On a GPU the count of rows decides how each is shared out."""
    count, size = (150, VOCABULARY) if device.type == "cuda" else (6, 3000)
    arguments = mixed_step(Maker(device, torch.bfloat16), [2] * count, size)
    whole = run(arguments)
    for requests in {1, 3, count // 10 + 1, count // 5, count // 2}:
        cuts = dict.fromkeys(("logits", "indices", "mask_rows"), 2 * requests)
        cuts |= {"slots": requests, "starts": requests + 1}
        part = run(arguments | {name: arguments[name][:end] for name, end in cuts.items()})
        for place in 0, 1, 2, 3, 5:
            assert torch.equal(part[place], whole[place][: len(part[place])])


@pytest.mark.gpu
def test_a_graph_serves_other_requests():
    make = Maker("cuda", torch.bfloat16)
    held = mixed_step(make, [4, 4], 5000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = corex_ops.sample(**held)
    for seed in range(1, 9):
        arguments = mixed_step(make, [4, 4], 5000, seed=seed)
        for name in held.keys() - {"max_drafts"}:
            held[name].copy_(arguments[name])
        graph.replay()
        assert_all_same(outputs, corex_ops.sample(**arguments))


@pytest.mark.gpu
def test_indices_out_of_range_give_tokens_in_range():
    make = Maker("cuda", torch.bfloat16)
    of_the_batch = "slots", "starts", "indices", "token_ids", "mask_rows", "positions"
    for name in *of_the_batch, "allowed", "word_starts":
        for wrong in -7, 1 << 30:
            arguments = mixed_step(make, [4, 2, 3], 1000)
            arguments[name].view(-1)[1::2] = wrong
            tokens, sampled, _, by_row = corex_ops.sample(**arguments)
            counted = tokens[torch.arange(4, device="cuda") < sampled[:, None]]
            assert all(0 <= token < 1000 for token in [*counted.tolist(), *by_row.tolist()])


@pytest.mark.gpu
@pytest.mark.profiled
def test_a_step_is_two_tuned_kernels():
    arguments = mixed_step(Maker("cuda", torch.bfloat16), [4], VOCABULARY)
    names = kernels_of(lambda: corex_ops.sample(**arguments))
    assert names.count("_kernel") == 2 and "scan_kernel" in names and "draw_kernel" in names


def test_bias_ids_out_of_order_are_refused():
    lists = {"bias_ids": torch.tensor([[5, 2]]).int(), "bias": torch.ones(1, 2)}
    with pytest.raises(ValueError, match="bias_ids holds 2 after 5; expected ascending ids"):
        corex_ops.sample(**one_request(torch.ones(1, 8), SamplingSettings(biased=2)), **lists)
