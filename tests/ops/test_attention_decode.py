"""The one op for a decode step's attention, beside the four that it stands for."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.paged import CACHE_LAYOUTS, Batch, dense_attention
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


def decode_step(make, lengths, layout="interleaved", **sizes):
    """A batch whose last tokens are yet to be cached, and the op's arguments. Zero is padding."""
    batch = Batch(make, [1] * len(lengths), lengths, layout, **sizes)
    arguments = {name: value for name, value in batch.arguments.items() if name != "starts"}
    tokens, heads, size = arguments["query"].shape
    places = map(batch.pages.slots, batch.tables, lengths)
    angles = make(40, 8, scale=3, dtype=torch.float32)
    return batch, arguments | {
        "gate": make(tokens, heads, size),
        "key": batch.new["new_key"],
        "value": batch.new["new_value"],
        "query_weight": make(size, scale=0.3),
        "key_weight": make(size, scale=0.3),
        "eps": 1e-6,
        "positions": make.ids(40, 3, tokens, dtype=torch.int64),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1).to(make.dtype),
        "sections": [3, 3, 2],
        "slots": make.ints([slots[-1] if slots else -1 for slots in places], torch.int64),
    }


def in_steps(a):
    query, key = corex_ops.qk_norm_rope(*map(a.get, ROTATION))
    caches = a["key_cache"], a["value_cache"]
    corex_ops.write_kv(key, a["value"], *caches, a["slots"])
    sequences = a["block_table"], a["lengths"], a["scale"]
    out, _ = corex_ops.paged_attention(query, *caches, *sequences, causal=False)
    return corex_ops.sigmoid_gate(out, a["gate"])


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
    (batch, fused), (_, stepped) = (
        decode_step(Maker(device, dtype, layout), lengths, cache_layout, **sizes) for _ in range(2)
    )
    out = corex_ops.attention_decode(**fused)
    assert_same_bits(out, in_steps(stepped))
    assert_all_same(map(fused.get, CACHES), map(stepped.get, CACHES))

    queries, keys = reference.qk_norm_rope(*exact([fused[name] for name in ROTATION]))
    for row, cached in enumerate(batch.cached):
        expected = torch.zeros_like(queries[:1])
        if lengths[row]:
            key, value = exact(cached)
            key[-1], value[-1] = keys[row], fused["value"][row]
            expected, _ = dense_attention(queries[row, None], key, value, fused["scale"])
        assert_close(out[row], expected[0] * exact(fused["gate"][row]).sigmoid(), scale=2)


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
def test_the_write_and_the_gate_take_no_launch():
    _, step = decode_step(Maker("cuda", torch.bfloat16), [70, 5], size=256)
    names = kernels_of(lambda: corex_ops.attention_decode(**step))
    assert names.count("run_tasks") == 1
    assert "split_decode_kernel" in names and "merge_parts_kernel" in names
