"""The ops over a cache of one-byte numbers, in any layout."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corex_ops
from tests.ops.paged import CACHE_LAYOUTS, FP8_TYPES, Batch, Pages, dense_attention
from tests.tensors import DTYPES, Maker, assert_all_same, assert_close, assert_same_bits

pytestmark = pytest.mark.parametrize("fp8", FP8_TYPES)


def every_number(fp8, device):
    return torch.arange(256, dtype=torch.uint8, device=device).view(fp8)


@pytest.mark.parametrize("layout", ["corex", "interleaved", "odd parts"])
@pytest.mark.parametrize("scale", [None, 0.25])
def test_writes_round_to_even_and_saturate(device, ops, fp8, layout, scale):
    numbers = every_number(fp8, device).double()[:128]
    numbers = numbers[numbers.isfinite()]
    lower, upper, most = numbers[:-1], numbers[1:], numbers[-1]
    ties = (lower + upper) / 2
    even = torch.where(torch.arange(len(ties), device=device) % 2 == 0, lower, upper)
    beyond = numbers.new_tensor([1.01, 1.2, 1e30, math.inf]) * most
    given = torch.cat([numbers, ties, ties * (1 - 2**-20), ties * (1 + 2**-20), beyond])
    expected = torch.cat([numbers, even, lower, upper, most.expand(4)])
    given, expected = (torch.cat([x, x.new_tensor([math.nan])]) for x in (given, expected))

    make = Maker(device, torch.float32)
    caches = Pages(make, layout, 1, 1, 1, len(given), fp8=fp8).caches
    key = (given * (scale or 1)).float().view(1, 1, -1)
    scales = [scale and torch.tensor(scale, device=device)] * 2
    ops.write_kv(key, -key, *caches, make.ints([0]), *scales)
    for cache, wanted in zip(caches, (expected, -expected), strict=True):
        torch.testing.assert_close(cache.double().flatten(), wanted, rtol=0, atol=0, equal_nan=True)


def test_every_byte_is_gathered_with_its_heads_scale(device, ops, fp8):
    cache = every_number(fp8, device).view(1, 1, 1, 256).expand(1, 2, 1, 256)
    scales = torch.tensor([[0.5, 3.0], [3.0, 0.5]], device=device).T
    both = torch.empty((2, 1, 2, 256), device=device)
    ops.gather_kv(cache, cache, torch.tensor([0], device=device), *both, *scales)
    expected = cache.float()[0, :, 0] * scales[:, None, :, None]
    torch.testing.assert_close(both, expected, rtol=0, atol=0, equal_nan=True)


@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 90)), min_size=1, max_size=3),
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 20), st.integers(1, 70)),
    st.booleans(),
    CACHE_LAYOUTS,
    DTYPES,
)
def test_attention_against_float64(device, ops, fp8, sequences, sizes, with_new, pages, dtype):
    counts, lengths = [count for count, _ in sequences], list(map(sum, sequences))
    batch = Batch(Maker(device, dtype), counts, lengths, pages, *sizes, fp8=fp8)
    results = ops.paged_attention(**batch.arguments, **batch.new if with_new else {})
    for actual, expected in zip(results, batch.expected(with_new=with_new), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("count", [4, 40])
def test_at_64k_keys_the_only_error_is_the_caches_own(device, fp8, count):
    """Any kernel over an FP8 cache has that error, and one that rounds its queries has more."""
    make, length, size = Maker(device, torch.bfloat16), 65_536, 256 if device.type == "cuda" else 16
    key, value, query = make(length, 1, size), make(length, 1, size), make(count, 2, size, scale=3)
    caches = Pages(make, "interleaved", 64, 1, 1024, size, fp8=fp8).caches
    corex_ops.write_kv(key, value, *caches, torch.arange(length, device=device))
    sequence = make.ints([list(range(64))]), make.ints([length]), size**-0.5, make.ints([0, count])
    out, _ = corex_ops.paged_attention(query, *caches, *sequence, decode_queries=4)
    truth, _ = dense_attention(query, key, value, size**-0.5)
    at_best, _ = dense_attention(query, key.to(fp8), value.to(fp8), size**-0.5)
    assert (out - truth).norm() <= 1.01 * (at_best - truth).norm()


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("page", [37, 8192 + 48])
def test_blocks_move_bit_for_bit(device, ops, fp8, as_bytes, page):
    make, dtype = Maker(device, torch.float32), torch.uint8 if as_bytes else fp8
    layer = make.ids(256, 2, 3, page, dtype=torch.uint8)
    staging, copy, flag = layer.new_zeros((2, 1, 2, page)), torch.zeros_like(layer), make.ints([0])
    ops.pack_blocks([layer.view(dtype)], make.ints([2, 0]), staging.view(dtype), flag)
    assert_same_bits(staging[:, 0], layer[:, [2, 0]].transpose(0, 1))
    ops.scatter_blocks(staging.view(dtype), make.ints([0, 1]), [copy.view(dtype)], flag)
    assert_all_same(copy[:, :2], layer[:, [2, 0]])
    assert not copy[:, 2].any() and not flag


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("key_scale", lambda x: x.repeat(2), r"key_scale has shape \(4\); expected \(Hkv=2\)"),
        ("key_scale", torch.Tensor.half, "key_scale has dtype float16; expected float32"),
        ("key_scale", torch.zeros_like, "key_scale holds a number that is not positive"),
        ("value_scale", lambda x: x / 0, "value_scale holds a number that is not positive"),
        ("value_cache", torch.Tensor.float, "value_scale is given for a cache that is not FP8"),
        ("key_cache", lambda x: x.view(torch.uint8), "key_cache has dtype uint8; expected"),
    ],
)
def test_wrong_scales_and_untyped_bytes_are_named(fp8, name, edit, message):
    arguments = Batch(Maker("cpu", torch.float32), [1], [5], fp8=fp8).arguments
    with pytest.raises(ValueError, match=message):
        corex_ops.paged_attention(**arguments | {name: edit(arguments[name])})
