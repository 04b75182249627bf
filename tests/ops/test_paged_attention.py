import math
import re

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.paged import CACHE_LAYOUTS, Batch
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits

each_layout = pytest.mark.parametrize("layout", ["corex", "interleaved"])


def assert_attends(results, expected):
    (out, lse), (wanted, wanted_lse) = results, expected
    assert lse.dtype == torch.float32
    assert_close(out, wanted)
    assert_close(lse, wanted_lse)


@given(
    st.lists(st.tuples(st.integers(0, 24), st.integers(0, 90)), min_size=1, max_size=4),
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 20), st.integers(1, 70)),
    st.booleans(),
    st.booleans(),
    CACHE_LAYOUTS,
    DTYPES,
    LAYOUTS,
)
@example([(1, 600), (40, 230)], (2, 8, 16, 256), True, False, "corex", torch.float16, "dense")
@example([(300, 3), (0, 0), (2, 256)], (1, 1, 5, 16), True, True, "corex", torch.float32, "offset")
@example([(3, 260), (9, 0)], (2, 2, 3, 540), True, True, "odd parts", torch.float32, "spaced")
@example([(2, 0), (2, 70)], (1, 70, 4, 257), False, False, "interleaved", torch.bfloat16, "padded")
def test_paged_attention(device, ops, sequences, sizes, causal, with_new, pages, dtype, layout):
    counts = [count for count, _ in sequences]
    lengths = [context + (count if causal and not with_new else 0) for count, context in sequences]
    batch = Batch(Maker(device, dtype, layout), counts, lengths, pages, *sizes)
    results = ops.paged_attention(**batch.arguments, causal=causal, **batch.new if with_new else {})
    assert results[0].dtype == dtype
    assert_attends(results, batch.expected(causal, with_new))


@pytest.mark.parametrize("count", [1, 5])
def test_odd_interleaved_pages(device, dtype, ops, count):
    batch = Batch(Maker(device, dtype), [count], [1057], block_size=1056, tables=[[3, 1]])
    assert_attends(ops.paged_attention(**batch.arguments), batch.expected())


@each_layout
@pytest.mark.parametrize("filler", [math.nan, math.inf, "noise"])
@pytest.mark.parametrize("with_new", [False, True])
def test_pages_are_shared_with_gdn_state(device, dtype, ops, layout, filler, with_new):
    def attend(filler):
        batch = Batch(Maker(device, dtype), [1, 1, 0, 15], [9, 1, 0, 15], layout, filler=filler)
        return ops.paged_attention(**batch.arguments, **batch.new if with_new else {})

    for actual, expected in zip(attend(filler), attend(0.0), strict=True):
        assert_same_bits(actual, expected)


def test_without_starts_each_sequence_has_one_query(device, ops):
    batch = Batch(Maker(device, torch.float32), [1, 1, 1], [20, 0, 3])
    results = ops.paged_attention(**batch.arguments | {"starts": None}, causal=False)
    assert_attends(results, batch.expected(causal=False))
    assert not results[0][1].any()


def test_rows_of_no_sequence_are_zero(device, ops):
    batch = Batch(Maker(device, torch.float32), [2, 3], [4, 9])
    query, starts = batch.arguments["query"], batch.arguments["starts"]
    padding = torch.full_like(query, math.nan)
    padded = {"query": torch.cat([padding, query, padding]), "starts": starts + 5}
    out, lse = ops.paged_attention(**batch.arguments | padded)
    assert_attends((out[5:10], lse[5:10]), batch.expected())
    for rows in (slice(0, 5), slice(10, 15)):
        assert not out[rows].any()
        assert lse[rows].isneginf().all()


def test_scores_too_large_to_exponentiate(device, ops):
    make = Maker(device, torch.float32)
    batch = Batch(make, [4], [300], size=4)
    # Whole numbers keep the scores exact. They keep rising, and so does the maximum.
    key = batch.cached[0][0].fill_(0).add_(torch.arange(300, device=device)[:, None, None])
    batch.pages.put(batch.tables[0], key, batch.cached[0][1])
    batch.arguments["query"].fill_(1)
    assert_attends(ops.paged_attention(**batch.arguments), batch.expected())


def test_a_live_nan_is_not_hidden(device, ops):
    batch = Batch(Maker(device, torch.float32), [1, 1], [5, 5])
    batch.arguments["key_cache"][batch.tables[0][0], :, 2, 0] = math.nan
    out, lse = ops.paged_attention(**batch.arguments)
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert_close(out[1], batch.expected()[0][1])


def test_a_cache_of_another_dtype(device, ops):
    batch = Batch(Maker(device, torch.bfloat16), [3], [20])
    batch.arguments["query"] = batch.arguments["query"].float()
    assert_attends(ops.paged_attention(**batch.arguments), batch.expected())


def test_results_depend_on_neighbours(device):
    batch = Batch(Maker(device, torch.bfloat16), [3, 30, 1], [70, 300, 9])
    a = batch.arguments
    alone = {key: a[key][1:2] for key in ("block_table", "lengths")}
    alone |= {"query": a["query"][3:33], "starts": a["starts"][1:3] - 3}
    together = corex_ops.paged_attention(**a)
    for actual, expected in zip(corex_ops.paged_attention(**a | alone), together, strict=True):
        assert_same_bits(actual, expected[3:33])


def test_the_reference_in_chunks_and_without_reading_lengths(device, monkeypatch):
    batch = Batch(Maker(device, torch.float32), [9, 0, 2], [20, 0, 2])
    monkeypatch.setitem(reference.paged_attention.__globals__, "MAX_SCORES", 500)
    assert_attends(reference.paged_attention(**batch.arguments), batch.expected())
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    for causal, with_new in ((True, False), (True, True), (False, True)):
        new = batch.new if with_new else {}
        results = reference.paged_attention(**batch.arguments, causal=causal, **new)
        assert_attends(results, batch.expected(causal, with_new))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("lengths", [15, 4], "lengths holds 15; expected 0 to 14"),
        ("lengths", [-1, 4], "lengths holds -1; expected 0 to 14"),
        ("lengths", [1, 4], "lengths holds 1; expected at least the sequence's 2 queries"),
        ("block_table", [[4, 0], [1, 0]], "block_table holds 4; expected less than 4"),
        ("block_table", [[-1, 0], [1, 0]], "block_table holds -1; expected at least 0"),
        ("block_table", [[2**62, 0], [1, 0]], f"block_table holds {2**62}; expected less than 4"),
        ("starts", [-1, 2, 5], "starts holds -1; expected at least 0"),
        ("starts", [0, 2**62, 5], f"starts holds {2**62}; expected less than 6"),
        ("starts", [0, 3, 2], "starts falls from 3 to 2"),
    ],
)
def test_impossible_values_raise_or_give_nan(device, name, values, message):
    make = Maker(device, torch.float32)
    batch = Batch(make, [2, 3], [6, 4], tables=[[2, 3], [1, 0]])
    arguments = batch.arguments | {name: make.ints(values, torch.int64)}
    if device.type == "cpu":
        with pytest.raises(ValueError, match=re.escape(message)):
            corex_ops.paged_attention(**arguments)
        return
    out, lse = corex_ops.paged_attention(**arguments)
    assert out[:2].isnan().all() and lse[:2].isnan().all()
    if name != "starts":
        assert_close(out[2:], batch.expected()[0][2:])


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("query", lambda x: x[:, :5], "query has 5 heads; expected a positive multiple"),
        ("key_cache", lambda x: x[:, :, :, :3], "key_cache has heads of 3 x 4 elements"),
        ("value_cache", lambda x: x[:, :, :5], "value_cache has shape (4, 2, 5, 32); expected"),
        ("starts", lambda x: x[:2], "starts has shape (2); expected (B+1=3)"),
        ("new_key", lambda x: None, "only one of new_key and new_value is given"),
    ],
)
def test_wrong_shapes_are_named(device, name, edit, message):
    batch = Batch(Maker(device, torch.float32), [2, 3], [6, 4], "corex")
    arguments = batch.arguments | batch.new
    with pytest.raises(ValueError, match=re.escape(message)):
        corex_ops.paged_attention(**arguments | {name: edit(arguments[name])})
