"""paged_attention's tuned kernels: half precision, heads of 128 or 256, and vLLM's cache layout."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops.planner import why_attention_is_untuned
from corex_ops.support import chip_of
from tests.ops.paged import FP8_OR_NOT, FP8_TYPES, Batch
from tests.tensors import Maker, assert_all_same, assert_close, kernels_of

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")
HALVES = [torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", HALVES, ids=["bf16", "fp16"])
each_cache = pytest.mark.parametrize("fp8", [None, *FP8_TYPES])
# Queries and lengths that take each way through the kernels.
SHAPES = {
    "decodes": ([1, 1, 1], [1057, 20, 65]),
    "a prompt": ([150], [150]),
    "a split prompt": ([5], [1057]),
    "mixed": ([1, 1, 0, 15, 40], [900, 1, 0, 15, 700]),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def batch_of(counts, lengths, dtype=torch.bfloat16, **options):
    options = {"group": 8, "block_size": 16, "size": 256} | options
    return Batch(Maker(GPU, dtype), counts, lengths, **options)


def assert_attends(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)


@given(
    st.lists(
        st.tuples(st.just(1) | st.integers(0, 70), st.integers(0, 90) | st.integers(0, 1500)),
        min_size=1,
        max_size=5,
    ),
    st.tuples(
        st.integers(1, 3),
        st.integers(1, 18),
        st.sampled_from([1, 7, 16, 48, 1056, 1088]),
        st.sampled_from([128, 256]),
    ),
    st.booleans(),
    st.booleans(),
    st.sampled_from(HALVES),
    st.sampled_from(["dense", "padded"]),
    st.sampled_from([torch.int32, torch.int64]),
)
@example([(1, 9000), (700, 1500)], (2, 8, 1088, 256), True, False, HALVES[0], "dense", torch.int32)
@example([(2, 20000)], (1, 6, 1056, 256), True, True, HALVES[1], "padded", torch.int64)
@example([(3, 0), (1, 0)], (1, 140, 16, 128), False, False, HALVES[0], "dense", torch.int32)
def test_against_float64(sequences, sizes, causal, with_new, dtype, layout, index_type):
    counts = [count for count, _ in sequences]
    lengths = [context + (count if causal and not with_new else 0) for count, context in sequences]
    batch = Batch(Maker(GPU, dtype, layout), counts, lengths, "interleaved", *sizes)
    for name in ("block_table", "lengths", "starts"):
        indices = batch.arguments[name].to(index_type)
        batch.arguments[name] = torch.stack([indices, -indices], dim=-1)[..., 0]
    new = batch.new if with_new else {}
    results = corex_ops.paged_attention(**batch.arguments, causal=causal, **new)
    assert_attends(results, batch.expected(causal, with_new))


@each_dtype
@each_shape
def test_a_few_keys_take_most_of_the_weight(dtype, shape):
    """With even weights the output is so near zero that a misplaced value would pass."""
    batch = batch_of(*shape, dtype)
    batch.arguments["query"] *= 8
    assert_attends(corex_ops.paged_attention(**batch.arguments), batch.expected())


@given(
    st.lists(
        st.tuples(st.integers(0, 9) | st.just(70), st.integers(0, 1500)), min_size=1, max_size=4
    ),
    st.tuples(
        st.integers(1, 3),
        st.sampled_from([1, 6, 8, 16]),
        st.sampled_from([7, 1088]),
        st.sampled_from([128, 256]),
    ),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from(HALVES),
    FP8_OR_NOT,
)
def test_drafts_beside_prompts_in_each_cache(sequences, sizes, decode_queries, dtype, fp8):
    counts, lengths = [count for count, _ in sequences], list(map(sum, sequences))
    batch = Batch(Maker(GPU, dtype), counts, lengths, "interleaved", *sizes, fp8=fp8)
    batch.arguments["query"] *= 4
    results = corex_ops.paged_attention(**batch.arguments, decode_queries=decode_queries)
    assert_attends(results, batch.expected())


@each_cache
@pytest.mark.parametrize("count", [1150, 1600])
def test_a_last_wave_of_tiles_is_split(fp8, count):
    batch = batch_of([4, count, 40], [900, 7000, 40], group=6, block_size=1088, kv_heads=3, fp8=fp8)
    batch.arguments["query"] *= 4
    assert_attends(corex_ops.paged_attention(**batch.arguments, decode_queries=4), batch.expected())


@pytest.mark.parametrize("fp8", FP8_TYPES)
@pytest.mark.parametrize("size", [128, 256])
def test_long_prompts_are_widened_once_as_far_as_the_buffer_goes(fp8, size):
    """With so many heads it ends inside the second prompt."""
    sizes = {"kv_heads": 32768 // size, "group": 4, "size": size, "block_size": 400}
    batch = batch_of([260, 3, 256], [1210, 20, 1100], fp8=fp8, **sizes)
    batch.arguments["query"] *= 4
    assert_attends(corex_ops.paged_attention(**batch.arguments), batch.expected())
    batch.arguments["block_table"][0, 0] = -1
    out, _ = corex_ops.paged_attention(**batch.arguments)
    assert out[:260].isnan().all() and not out[260:].isnan().any()


@pytest.mark.parametrize("padding", [1, 1000])
def test_a_split_prompt_that_is_padded(padding):
    batch = batch_of([90], [5000])
    query = torch.nn.functional.pad(batch.arguments["query"], (0, 0, 0, 0, 0, padding))
    results = corex_ops.paged_attention(**batch.arguments | {"query": query})
    assert_attends([x[:90] for x in results], batch.expected())


@each_cache
def test_invariant_bits_in_each_cache(fp8):
    a = batch_of([3, 150, 1], [700, 3000, 9], fp8=fp8).arguments | {"invariant": True}
    last = {"query": a["query"][152:153], "starts": None}
    last |= {name: a[name][1:2] for name in ("block_table", "lengths")}
    together = corex_ops.paged_attention(**a, decode_queries=4)
    assert_all_same(corex_ops.paged_attention(**a | last), [x[152:153] for x in together])


@pytest.mark.parametrize("fp8", FP8_TYPES)
@each_shape
def test_a_scale_that_is_not_positive_gives_nan(fp8, shape):
    arguments = batch_of(*shape, fp8=fp8).arguments
    for name in "key_scale", "value_scale":
        assert corex_ops.paged_attention(**arguments | {name: -arguments[name]})[0].isnan().all()


@pytest.mark.parametrize("count", [4, 300])
def test_scratch_does_not_grow_with_the_context(count):
    def peak(length):
        arguments = batch_of([count], [length], block_size=1088, fp8=FP8_TYPES[0]).arguments
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        corex_ops.paged_attention(**arguments, decode_queries=4)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert peak(262_144) == peak(8192)


@pytest.mark.parametrize("with_starts", [False, True])
def test_more_sequences_than_a_warp_has_lanes(with_starts):
    lengths = [3000 if b % 37 == 5 else 1 + b for b in range(100)]
    counts = [3 if with_starts and b % 9 == 8 else 1 for b in range(100)]
    batch = batch_of(counts, lengths, block_size=1088, kv_heads=1)
    arguments = batch.arguments | ({} if with_starts else {"starts": None})
    assert_attends(corex_ops.paged_attention(**arguments), batch.expected())


@each_dtype
@pytest.mark.parametrize("count", [1, 5, 1057])
def test_odd_interleaved_pages(dtype, count):
    batch = batch_of([count], [1057], dtype, block_size=1056, tables=[[3, 1]])
    assert_attends(corex_ops.paged_attention(**batch.arguments), batch.expected())


@each_shape
@pytest.mark.parametrize("filler", [math.nan, math.inf, "noise"])
@pytest.mark.parametrize("with_new", [False, True])
def test_pages_are_shared_with_gdn_state(shape, filler, with_new):
    def attend(filler):
        batch = batch_of(*shape, block_size=1088, filler=filler)
        return corex_ops.paged_attention(**batch.arguments, **batch.new if with_new else {})

    assert_all_same(attend(filler), attend(0.0))


@each_shape
def test_sums_in_arrival_order(shape):
    arguments = batch_of(*shape).arguments
    first = corex_ops.paged_attention(**arguments)
    for _ in range(100):
        assert_all_same(corex_ops.paged_attention(**arguments), first)


@each_shape
def test_rows_of_no_sequence_are_zero(shape):
    batch = batch_of(*shape)
    query, starts = batch.arguments["query"], batch.arguments["starts"]
    padding = query.new_full((40, *query.shape[1:]), math.nan)
    padded = {"query": torch.cat([padding, query, padding]), "starts": starts + 40}
    out, lse = corex_ops.paged_attention(**batch.arguments | padded)
    assert_attends((out[40:-40], lse[40:-40]), batch.expected())
    for rows in (slice(0, 40), slice(-40, None)):
        assert not out[rows].any()
        assert lse[rows].isneginf().all()


@each_dtype
@pytest.mark.parametrize("count", [1, 4, 1200])
def test_scores_too_large_to_exponentiate(dtype, count):
    batch = batch_of([count], [1200], dtype)
    # Whole numbers keep the scores exact. They keep rising, and so does the maximum.
    key, value = batch.cached[0]
    key.fill_(0).add_(torch.arange(1200, device=GPU)[:, None, None] // 5)
    batch.pages.put(batch.tables[0], key, value)
    batch.arguments["query"].fill_(1)
    assert_attends(corex_ops.paged_attention(**batch.arguments), batch.expected())


@each_cache
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("length", [5, 1000])
def test_a_live_nan_is_not_hidden(count, length, fp8):
    batch = batch_of([count, count], [length, length], fp8=fp8)
    batch.arguments["key_cache"][batch.tables[0][0], :, 2, 0] = math.nan
    out, lse = corex_ops.paged_attention(**batch.arguments)
    assert out[:count].isnan().all() and lse[:count].isnan().all()
    assert_close(out[count:], batch.expected()[0][count:])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("length", [20, 1000])
@pytest.mark.parametrize("name", ["lengths", "block_table", "starts"])
@pytest.mark.parametrize("fp8", [None, *FP8_TYPES[:1]])
def test_impossible_values_give_nan(count, length, name, fp8):
    batch = batch_of([count, count], [length, length], fp8=fp8)
    expected = batch.expected()[0]
    first_too_large = {
        "lengths": len(batch.tables[0]) * 16 + 1,
        "block_table": len(batch.arguments["key_cache"]),
        "starts": count + 1,
    }
    too_short = [count - 1] if name == "lengths" else []
    for value in (-1, -(2**31), first_too_large[name], 2**31 - 1, 2**32 + 1, 2**62, *too_short):
        indices = batch.arguments[name].to(torch.int64, copy=True)
        indices.view(-1)[0] = value
        out, lse = corex_ops.paged_attention(**batch.arguments | {name: indices})
        assert out[:count].isnan().all() and lse[:count].isnan().all()
        if name != "starts":
            assert_close(out[count:], expected[count:])


@pytest.mark.large
@pytest.mark.parametrize("count", [1, 20])
def test_offsets_pass_2_to_the_31(count):
    batch = batch_of([count], [300], block_size=112, tables=[[2, 0, 1]])
    pool = torch.empty((3, 2**30), dtype=torch.bfloat16, device=GPU)[:, : 112 * 2 * 512]
    keys, values = pool.unflatten(1, (112, 2, 512)).transpose(1, 2).chunk(2, dim=-1)
    far = {"key_cache": keys, "value_cache": values}
    for name, cache in far.items():
        cache.copy_(batch.arguments[name])
    assert_attends(corex_ops.paged_attention(**batch.arguments | far), batch.expected())


@pytest.mark.overlapping
@pytest.mark.parametrize("is_decode", [True, False])
def test_a_capture_follows_new_lengths(is_decode):
    """The graph also stores the last tokens, just before the kernels that read them."""

    def step(counts, lengths):
        tables = [[2 * b, 2 * b + 1] for b in range(4)]
        batch = batch_of(counts, lengths, block_size=1088, tables=tables)
        slots = [batch.pages.slots(t, n)[-1] for t, n in zip(tables, lengths, strict=True)]
        for cache in batch.pages.caches:
            for slot in slots:
                cache[slot // 1088, :, slot % 1088] = math.nan
        key, value = (torch.stack([pair[i][-1] for pair in batch.cached]) for i in (0, 1))
        last = {"key": key, "value": value, "slots": torch.tensor(slots, device=GPU)}
        return batch, last

    counts = [[1] * 4] * 3 if is_decode else [[9, 1, 1, 9], [1, 17, 1, 1], [5, 5, 5, 5]]
    lengths = [[20, 20, 20, 20], [2100, 64, 1, 1089], [5, 2176, 700, 129]]
    held, held_last = step(counts[0], lengths[0])
    arguments = held.arguments | ({"starts": None} if is_decode else {})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        caches = {name: arguments[name] for name in ("key_cache", "value_cache")}
        corex_ops.write_kv(**held_last, **caches)
        results = corex_ops.paged_attention(**arguments)
    for batch, last in map(step, counts[::-1], lengths[::-1]):
        for name, value in (batch.arguments | last).items():
            if name != "scale":
                (held.arguments | held_last)[name].copy_(value)
        graph.replay()
        assert_attends(results, batch.expected())


@pytest.mark.overlapping
def test_a_capture_whose_lengths_the_kernel_before_writes():
    """A decode starts while that kernel runs, and looks at the lengths before they are final."""
    batch = batch_of([1] * 4, [2000, 3, 700, 64])
    lengths = batch.arguments["lengths"]
    final = lengths.clone().view(torch.bfloat16).view(1, 1, 8)
    as_cache = lengths.view(torch.bfloat16).view(1, 1, 1, 8)
    spare, slots = torch.empty_like(as_cache), lengths.new_zeros(1)
    x, weight = final.new_ones((1, 4096)), final.new_ones((8192, 4096))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        corex_ops.linear(x, [weight])
        corex_ops.write_kv(final, final, as_cache, spare, slots)
        results = corex_ops.paged_attention(**batch.arguments | {"starts": None})
    for stale in (0, 1, 1999, -1, 2**31 - 1):
        lengths.fill_(stale)
        graph.replay()
        assert_attends(results, batch.expected())


@pytest.mark.profiled
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("size", [64, 128, 256])
@each_cache
def test_the_rule_says_which_kernels_run(dtype, size, fp8):
    arguments = batch_of([1, 15, 130], [900, 15, 700], dtype, size=size, fp8=fp8).arguments
    launches = kernels_of(lambda: corex_ops.paged_attention(**arguments))
    is_tuned = why_attention_is_untuned(GPU, dtype, size) is None
    prefill = "warpgroup_prefill_kernel" if chip_of(GPU).has_wgmma else "warp_prefill_kernel"
    for kernel in (prefill, "split_decode_kernel", "merge_parts_kernel"):
        assert (kernel in launches) == is_tuned
    assert ("run_tasks" in launches) != is_tuned
    assert ("widen_cache_kernel" in launches) == bool(is_tuned and fp8 and chip_of(GPU).has_wgmma)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 100) | st.integers(0, 900)), max_size=8),
    st.sampled_from([(1, 13), (1, 33), (9, 2)]),
    FP8_OR_NOT,
)
def test_each_layout_of_the_decodes_line(sequences, sizes, fp8):
    """Many KV heads leave few shares, which then align, or hold gaps and several sequences."""
    repeats, kv_heads = sizes
    sequences = [(1, 300), *sequences * repeats]
    counts, lengths = [count for count, _ in sequences], list(map(sum, sequences))
    batch = batch_of(counts, lengths, size=128, group=1, kv_heads=kv_heads, block_size=272, fp8=fp8)
    batch.arguments["query"] *= 4
    assert_attends(corex_ops.paged_attention(**batch.arguments, decode_queries=3), batch.expected())


@pytest.mark.parametrize("fp8", FP8_TYPES)
@pytest.mark.parametrize("count", [1, 4, 8, 40])
def test_queries_beyond_float16_beside_an_fp8_cache(fp8, count):
    """Each head is half its neighbour, so that some fit and none may take another's divisor."""
    batch = batch_of([count], [700], fp8=fp8)
    powers = 21 - torch.arange(count * 16, device=GPU).view(count, 16, 1) % 11
    batch.arguments["query"] *= 2.0**powers
    batch.arguments["scale"] *= 2.0**-19
    results = corex_ops.paged_attention(**batch.arguments, decode_queries=min(count, 8))
    assert_attends(results, batch.expected())


@each_cache
@pytest.mark.parametrize("count", [1, 4, 8, 16])
def test_a_decode_whose_earlier_keys_score_higher(fp8, count):
    """A block goes through a sequence's tiles from the last, so it must rescale its sums."""
    batch, copies = batch_of([count], [900], block_size=1088, fp8=fp8), 40
    (key, value), ramp = batch.cached[0], torch.linspace(3, 0, 900, device=GPU)[:, None, None]
    tokens = (key * ramp).to(torch.bfloat16), value.to(torch.bfloat16)
    batch.pages.put(batch.tables[0], *batch.stored(*tokens))
    batch.cached[0] = batch.rounded(*tokens)
    batch.arguments["query"] *= 3
    many = {
        n: torch.cat([batch.arguments[n]] * copies) for n in ("query", "block_table", "lengths")
    }
    many["starts"] = torch.arange(copies + 1, device=GPU) * count
    results = corex_ops.paged_attention(**batch.arguments | many, decode_queries=count)
    assert_attends(results, [torch.cat([x] * copies) for x in batch.expected()])
