"""The one op for a decode step's attention, beside the four that it stands for."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.paged import CACHE_LAYOUTS, FP8_OR_NOT, FP8_TYPES, Batch, dense_attention
from tests.tensors import (
    DTYPES,
    LAYOUTS,
    Maker,
    assert_all_same,
    assert_close,
    assert_same_bits,
    exact,
    kernels_of,
)

ROTATION = "query", "key", "query_weight", "key_weight", "eps", "positions", "cos_sin", "sections"
CACHES = "key_cache", "value_cache"


def decode_step(make, lengths, layout="interleaved", counts=None, rotated=16, **options):
    """A batch whose last tokens are yet to be cached, and the op's arguments.

    Without `counts` each sequence has one, and a length of zero is padding.
    """
    batch = Batch(make, counts or [1] * len(lengths), lengths, layout, **options)
    slots = []
    for table, length, count in zip(batch.tables, lengths, batch.counts, strict=True):
        slots += batch.pages.slots(table, length)[length - count :] if length else [-1] * count
    tokens, heads, size = batch.arguments["query"].shape
    angles, third = make(40, rotated // 2, scale=3, dtype=torch.float32), rotated // 6
    positions = make.ids(40, 3, tokens, dtype=torch.int64)
    positions[:, 1::2] = positions[0, 1::2]  # text
    drafts = {"decode_queries": max(counts)} if counts else {"starts": None}
    return batch, batch.arguments | drafts | {
        "gate": make(tokens, heads, size),
        "key": batch.new["new_key"],
        "value": batch.new["new_value"],
        "query_weight": make(size, scale=0.3),
        "key_weight": make(size, scale=0.3),
        "eps": 1e-6,
        "positions": positions,
        "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1).to(make.dtype),
        "sections": [rotated // 2 - 2 * third - 1, third + 1, third],
        "slots": make.ints(slots, torch.int64),
    }


def in_steps(a):
    query, key = corex_ops.qk_norm_rope(*map(a.get, ROTATION))
    caches = a["key_cache"], a["value_cache"]
    scales = {name: a.get(name) for name in ("key_scale", "value_scale")}
    corex_ops.write_kv(key, a["value"], *caches, a["slots"], **scales)
    sequences = a["block_table"], a["lengths"], a["scale"], a["starts"], a["starts"] is not None
    options = scales | {"decode_queries": a.get("decode_queries", 1)}
    out, _ = corex_ops.paged_attention(query, *caches, *sequences, **options)
    return corex_ops.sigmoid_gate(out, a["gate"])


def in_float64(batch, a):
    queries, keys = reference.qk_norm_rope(*exact([a[name] for name in ROTATION]))
    if batch.fp8:  # A last bit before the rounding would be a whole step of FP8 after it.
        keys = corex_ops.qk_norm_rope(*map(a.get, ROTATION))[1]
    pieces = (x.split(batch.counts) for x in (queries, *batch.rounded(keys, a["value"])))
    results = []
    for cached, query, *new in zip(batch.cached, *pieces, strict=True):
        if not len(cached[0]):
            results.append(torch.zeros_like(query))
            continue
        old = (x[: len(x) - len(query)] for x in cached)
        key, value = (torch.cat(exact(pair)) for pair in zip(old, new, strict=True))
        results.append(dense_attention(query, key, value, a["scale"])[0])
    return torch.cat(results) * exact(a["gate"]).sigmoid()


def assert_as_its_steps_and_float64(make_step):
    (batch, fused), (_, stepped) = make_step(), make_step()
    out = corex_ops.attention_decode(**fused)
    assert_close(out, in_float64(batch, fused), scale=2)
    assert_same_bits(out, in_steps(stepped))
    assert_all_same(map(fused.get, CACHES), map(stepped.get, CACHES))


@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=5),
    st.sampled_from([16, 40, 128, 256]),
    st.integers(1, 10),
    st.sampled_from([7, 16]),
    CACHE_LAYOUTS,
    DTYPES,
    LAYOUTS,
)
@example([1, 64, 0, 700], 256, 8, 16, "interleaved", torch.bfloat16, "padded")
@example([65, 0, 3] * 13, 128, 10, 7, "interleaved", torch.float16, "dense")
def test_attention_decode(device, lengths, size, group, block_size, cache_layout, dtype, layout):
    sizes = {"size": size, "group": group, "block_size": block_size}
    assert_as_its_steps_and_float64(
        lambda: decode_step(Maker(device, dtype, layout), lengths, cache_layout, **sizes)
    )


@given(
    st.lists(st.tuples(st.integers(0, 17), st.integers(0, 300)), max_size=3),
    st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(0, 300)),
    st.sampled_from([(128, 32), (256, 16), (256, 64)]),
    st.sampled_from([1, 6, 8, 16]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    FP8_OR_NOT,
)
@example([], (4, 1086), (256, 64), 8, torch.bfloat16, None)
def test_drafts_and_fp8_caches(device, others, first, sizes, group, dtype, fp8):
    counts = [count for count, _ in (first, *others)]
    lengths = [count + context for count, context in (first, *others)]
    options = {"size": sizes[0], "rotated": sizes[1], "group": group, "fp8": fp8, "block_size": 272}
    assert_as_its_steps_and_float64(
        lambda: decode_step(Maker(device, dtype, "padded"), lengths, counts=counts, **options)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, *FP8_TYPES])
@pytest.mark.parametrize(("sequences", "count"), [(1, 4), (3, 16), (20, 8), (70, 4), (300, 1)])
def test_shares_that_cut_and_join_sequences(fp8, sequences, count):
    lengths = [20_000, *(count + b * 379 % 900 for b in range(1, sequences))]
    counts = [count if b % 5 < 4 else count // 2 for b in range(sequences)]
    tables = [[*range(20)], *([19 + b] + [0] * 19 for b in range(1, sequences))]
    options = {"size": 256, "rotated": 64, "group": 8, "block_size": 1088, "tables": tables}

    def make_step():
        make = Maker("cuda", torch.bfloat16)
        batch, step = decode_step(make, lengths, counts=counts, fp8=fp8, **options)
        step["query_weight"] += 1  # Even weights would hide a misplaced value.
        return batch, step

    assert_as_its_steps_and_float64(make_step)


@pytest.mark.parametrize("fp8", [None, *FP8_TYPES])
def test_the_padding_of_a_graph_with_drafts(device, ops, fp8):
    make = Maker(device, torch.bfloat16)
    batch, step = decode_step(make, [70, 3, 0, 0], counts=[4, 3, 0, 0], size=256, fp8=fp8)
    expected = in_float64(batch, step)
    for name, filler in {"query": math.nan, "key": math.nan, "value": math.nan, "gate": 1}.items():
        step[name] = F.pad(step[name], (0, 0, 0, 0, 0, 9), value=filler)
    step["slots"] = F.pad(step["slots"], (0, 9), value=-1)
    step["positions"] = F.pad(step["positions"], (0, 9))
    out = ops.attention_decode(**step)
    assert_close(out[:7], expected, scale=2)
    assert not out[7:].any()


def test_more_drafts_than_promised(device):
    _, step = decode_step(Maker(device, torch.bfloat16), [9, 9], counts=[4, 2], size=256)
    with pytest.raises(ValueError, match="decode_queries is 33; expected 1 to 32"):
        corex_ops.attention_decode(**step | {"decode_queries": 33})
    if device.type == "cuda":
        assert corex_ops.attention_decode(**step | {"decode_queries": 3})[:4].isnan().all()
        return
    with pytest.raises(ValueError, match="4 queries; expected at most decode_queries=3"):
        corex_ops.attention_decode(**step | {"decode_queries": 3})


@pytest.mark.parametrize("fp8", FP8_TYPES)
def test_new_tokens_saturate(device, fp8):
    def arguments():
        _, step = decode_step(Maker(device, torch.bfloat16), [4], counts=[4], size=256, fp8=fp8)
        return step | dict.fromkeys(("key_scale", "value_scale"), torch.tensor(1e-5, device=device))

    fused, stepped = arguments(), arguments()
    out = corex_ops.attention_decode(**fused)
    assert out.isfinite().all()
    assert_same_bits(out, in_steps(stepped))
    for name in CACHES:
        assert fused[name].float().nan_to_num().max() == torch.finfo(fp8).max
        assert_same_bits(fused[name], stepped[name])


@pytest.mark.parametrize("awkward", ["gate", "value", "key_cache", "value_cache"])
def test_one_argument_that_the_tuned_kernels_cannot_take(device, awkward):
    def arguments():
        _, step = decode_step(Maker(device, torch.bfloat16), [70, 5], size=128)
        value = step[awkward]
        other = value.float() if awkward in CACHES else value.mT.contiguous().mT
        return step | {awkward: other}

    fused, stepped = arguments(), arguments()
    assert_close(corex_ops.attention_decode(**fused), in_steps(stepped))
    assert_all_same(map(fused.get, CACHES), map(stepped.get, CACHES))


def test_padding_may_hold_anything_and_writes_nothing(device, dtype):
    _, step = decode_step(Maker(device, dtype), [0, 0], size=128)
    before = [step[name].clone() for name in CACHES]
    for name in "query", "key", "value":
        step[name].fill_(math.nan)
    assert not corex_ops.attention_decode(**step).any()
    assert_all_same(map(step.get, CACHES), before)


@pytest.mark.parametrize("name", ["slots", "lengths", "positions"])
def test_an_index_out_of_range_leaves_the_caches_alone(name):
    _, step = decode_step(Maker("cpu", torch.float32), [9, 4])
    before = [step[cache].clone() for cache in CACHES]
    step[name][..., -1] = 10_000
    with pytest.raises(ValueError, match=f"attention_decode: {name} holds 10000; expected"):
        corex_ops.attention_decode(**step)
    assert_all_same(map(step.get, CACHES), before)


@pytest.mark.gpu
@pytest.mark.parametrize("slot", [10_000, 2**62])
def test_a_slot_past_the_cache_is_skipped_on_a_gpu(slot):
    _, step = decode_step(Maker("cuda", torch.bfloat16), [9], size=128)
    before = [step[name].clone() for name in CACHES]
    corex_ops.attention_decode(**step | {"slots": torch.tensor([slot], device="cuda")})
    assert_all_same(map(step.get, CACHES), before)


@pytest.mark.gpu
@pytest.mark.profiled
@pytest.mark.parametrize("fp8", [None, *FP8_TYPES])
@pytest.mark.parametrize("counts", [None, [4, 2]])
def test_the_norm_the_write_and_the_gate_take_no_launch(fp8, counts):
    _, step = decode_step(Maker("cuda", torch.bfloat16), [70, 5], counts=counts, size=256, fp8=fp8)
    names = kernels_of(lambda: corex_ops.attention_decode(**step))
    assert "run_tasks" not in names and "prefill" not in names
    assert "split_decode_kernel" in names and "merge_parts_kernel" in names


@pytest.mark.gpu
@pytest.mark.overlapping
@pytest.mark.parametrize("name", ["lengths", "starts", "block_table", "positions", "slots"])
def test_a_capture_whose_indices_the_kernel_before_writes(name):
    """The decode starts while that kernel runs, and guesses from them before they are final."""

    def arguments():
        make = Maker("cuda", torch.bfloat16)
        sizes = {"size": 256, "group": 4, "block_size": 16}
        return decode_step(make, [700, 3, 64], counts=[4, 3, 1], **sizes)[1]

    step, stepped = arguments(), arguments()
    expected, indices = in_steps(stepped), step[name]
    words = F.pad(indices.flatten(), (0, -indices.numel() % 4))
    step[name] = words[: indices.numel()].view(indices.shape)
    final = words.clone().view(torch.bfloat16).view(1, 1, -1)
    as_cache = words.view(torch.bfloat16).view(1, 1, 1, -1)
    spare, slots = torch.empty_like(as_cache), words.new_zeros(1)
    x, weight = final.new_ones((1, 2048)), final.new_ones((4096, 2048))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        corex_ops.linear(x, [weight])
        corex_ops.write_kv(final, final, as_cache, spare, slots)
        out = corex_ops.attention_decode(**step)
    for stale in indices * 0, indices - 1, indices + 1, indices.flip(-1), indices * 0 + 2**31 - 1:
        step[name].copy_(stale)
        graph.replay()
        assert_same_bits(out, expected)
        assert_all_same(map(step.get, CACHES), map(stepped.get, CACHES))
