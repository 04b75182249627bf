import math
import re

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from tests.ops.paged import CACHE_LAYOUTS, Pages, cache_ops, dense_attention
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_all_same, assert_close, assert_same_bits

TABLE = [3, 1, 4, 0]
SIZES = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70))


def noisy_pages(make, layout, *sizes):
    torch.manual_seed(0)
    return Pages(make, layout, 5, *sizes, filler="noise")


def check_write(ops, make, tokens_dtype, layout, sizes, table, length):
    """Every byte of the caches is compared, so a stray write shows."""
    heads, _, size = sizes
    key, value = (make(length, heads, size, dtype=tokens_dtype) for _ in range(2))
    pages, expected = noisy_pages(make, layout, *sizes), noisy_pages(make, layout, *sizes)
    expected.put(table, key, value)
    ops.write_kv(key, value, *pages.caches, make.ints(pages.slots(table, length), torch.int64))
    assert_all_same(pages.caches, expected.caches)


def check_gather(ops, make, tokens_dtype, layout, sizes, table, length):
    heads, _, size = sizes
    tokens = make(length, heads, size), make(length, heads, size)
    pages = noisy_pages(make, layout, *sizes)
    pages.put(table, *tokens)
    out = [make(length, heads, size, dtype=tokens_dtype) for _ in range(2)]
    ops.gather_kv(*pages.caches, make.ints([*table, -7]), *out)
    assert_all_same(out, [x.to(tokens_dtype) for x in tokens])


both_ways = pytest.mark.parametrize("check", [check_write, check_gather])


@both_ways
@given(SIZES, st.floats(0, 4), CACHE_LAYOUTS, DTYPES, DTYPES, LAYOUTS)
@example((2, 16, 256), 3.5, "corex", torch.float16, torch.float16, "dense")
@example((1, 2, 600), 2.5, "interleaved", torch.float32, torch.float32, "padded")
def test_tokens_move_exactly(device, ops, check, sizes, blocks, pages, dtype, tokens_dtype, layout):
    make = Maker(device, dtype, layout)
    check(ops, make, tokens_dtype, pages, sizes, TABLE, int(blocks * sizes[1]))


@both_ways
def test_odd_interleaved_pages(device, dtype, ops, check):
    check(ops, Maker(device, dtype), dtype, "interleaved", (2, 1056, 32), [3, 1], 1057)


@both_ways
@pytest.mark.parametrize("layout", ["corex", "interleaved"])
def test_pages_are_shared_with_gdn_state(device, dtype, ops, check, layout):
    check(ops, Maker(device, dtype), dtype, layout, (2, 7, 32), TABLE, 9)


@pytest.mark.parametrize(
    ("slots", "expected"), [([-1, 5, -9], [1, 1, 1, 1, 1, 3, 1, 1]), ([-1, -1, -1], [1] * 8)]
)
def test_padding_slots_write_nothing(device, ops, slots, expected):
    make = Maker(device, torch.float32)
    keys, values = torch.ones(2, 2, 1, 4, 1, device=device)
    new = make.ints([2, 3, 4], torch.float32).view(3, 1, 1)
    ops.write_kv(new, new, keys, values, make.ints(slots))
    assert keys.flatten().tolist() == values.flatten().tolist() == expected


@pytest.mark.parametrize("slot", [20, 2**62])
def test_a_slot_past_the_cache_writes_nothing(device, slot):
    make = Maker(device, torch.bfloat16)
    arguments = cache_ops(make, 3)["write_kv"] | {"slots": make.ints([-1, slot, -1], torch.int64)}
    before = arguments["key_cache"].clone()
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"slots holds {slot}; expected less than 20"):
            corex_ops.write_kv(**arguments)
    else:
        corex_ops.write_kv(**arguments)
    assert_same_bits(arguments["key_cache"], before)


@pytest.mark.parametrize("block", [-1, 7, 2**62])
def test_gathering_a_block_outside_the_cache_raises_or_gives_nan(device, block):
    make = Maker(device, torch.bfloat16)
    arguments = cache_ops(make, 5)["gather_kv"] | {"blocks": make.ints([1, block], torch.int64)}
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"blocks holds {block}; expected"):
            corex_ops.gather_kv(**arguments)
        return
    corex_ops.gather_kv(**arguments)
    for name in ("key", "value"):
        assert arguments[name].isnan().flatten(1).all(1).tolist() == [False] * 4 + [True]


def check_transfer(ops, layers, ids, staging, make):
    """Packs, then scatters other rows back. Both are held against copies of one row at a time."""
    blocks, count = make.ints(ids, torch.int64), layers[0].shape[1]
    inside = [(row, block) for row, block in enumerate(ids) if 0 <= block < count]
    expected, flag = staging.clone(), make.ints([0])
    for row, block in inside:
        expected[row] = torch.stack([layer[:, block] for layer in layers])
    ops.pack_blocks(layers, blocks, staging, flag)
    assert_same_bits(staging, expected)
    assert flag.item() == (len(inside) < len(ids))

    staging.copy_(staging.flip(0))
    expected, flag = torch.stack(layers), make.ints([0])
    for row, block in inside:
        expected[:, :, block] = staging[row]
    ops.scatter_blocks(staging, blocks, layers, flag)
    assert_same_bits(torch.stack(layers), expected)
    assert flag.item() == (len(inside) < len(ids))


@given(
    st.integers(1, 3),
    st.lists(st.integers(-2, 7), max_size=6, unique=True),
    st.integers(1, 70),
    DTYPES,
    LAYOUTS,
)
@example(2, [5, 2**62, 0, -(2**63)], 8192 * 2 + 9, torch.bfloat16, "padded")
@example(1, [6, -1], 8, torch.float32, "dense")
def test_blocks_move_exactly(device, ops, count, ids, page, dtype, layout):
    make = Maker(device, dtype, layout)
    layers = [make(2, 6, page) for _ in range(count)]
    check_transfer(ops, layers, ids, make(len(ids), count, 2, page), make)


@pytest.mark.parametrize("layout", ["corex", "interleaved"])
def test_odd_interleaved_pages_shared_with_gdn_state_keep_their_bytes(device, dtype, layout):
    make = Maker(device, dtype)
    key_cache, _ = noisy_pages(make, "corex", 2, 1056, 16).caches
    pool = key_cache.transpose(2, 3).flatten(1)
    layer = pool.view(5, 2, -1) if layout == "corex" else pool.view(5, -1, 2).mT
    assert layer.isnan().any()
    check_transfer(corex_ops, [layer.transpose(0, 1)], [3, 1], make(2, 1, 2, 1056 * 16), make)


def test_a_good_transfer_leaves_the_flag_set(device, ops):
    arguments = cache_ops(Maker(device, torch.float16), 2)["pack_blocks"]
    arguments["error_flag"].fill_(1)
    ops.pack_blocks(**arguments)
    assert arguments["error_flag"].item() == 1


@pytest.mark.parametrize(
    ("name", "key", "edit", "message"),
    [
        (
            "scatter_blocks",
            "layers",
            lambda x: [x[0], x[1][..., :8]],
            "layers[1] has shape (2, 7, 8)",
        ),
        ("scatter_blocks", "layers", lambda x: [x[0], x[1].float()], "layers[1] has dtype float32"),
        ("pack_blocks", "layers", lambda x: [], "layers is empty"),
        (
            "pack_blocks",
            "error_flag",
            torch.Tensor.long,
            "error_flag has dtype int64; expected int32",
        ),
        ("gather_kv", "blocks", lambda x: x[:1], "blocks holds 1 ids; expected at least 2"),
        ("write_kv", "slots", lambda x: x[:1], "slots has shape (1); expected (T=5)"),
        (
            "write_kv",
            "value_cache",
            lambda x: x[:1].expand_as(x),
            "value_cache is changed in place",
        ),
    ],
)
def test_wrong_arguments_are_named_before_any_copy(device, name, key, edit, message):
    arguments, fresh = (cache_ops(Maker(device, torch.bfloat16), 5)[name] for _ in range(2))
    with pytest.raises(ValueError, match=re.escape(f"corex::{name}: {message}")):
        getattr(corex_ops, name)(**arguments | {key: edit(arguments[key])})
    torch.testing.assert_close(arguments, fresh, rtol=0, atol=0)


@pytest.mark.large
def test_offsets_pass_two_to_the_31_in_the_cache(device):
    make = Maker(device, torch.bfloat16)
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    layer = storage.as_strided((2, 3, 64), (64, 2**30, 1))
    caches = layer.view(2, 3, 1, 4, 16).unbind()
    query, key, value, blocks = make(1, 2, 16), make(4, 1, 16), make(4, 1, 16), make.ints([2])
    corex_ops.write_kv(key, value, *caches, make.ints([8, 9, 10, 11]))
    assert_all_same([cache[2].transpose(0, 1) for cache in caches], [key, value])

    out, _ = corex_ops.paged_attention(query, *caches, blocks[None], make.ints([4]), 0.25)
    assert_close(out, dense_attention(query, key, value, 0.25)[0])
    gathered = torch.full((2, 4, 1, 16), math.nan, dtype=torch.bfloat16, device=device)
    corex_ops.gather_kv(*caches, blocks, *gathered)
    assert_all_same(gathered, [key, value])

    staging, flag = make(1, 1, 2, 64), make.ints([0])
    corex_ops.pack_blocks([layer], blocks, staging, flag)
    assert_same_bits(staging[0, 0], layer[:, 2])
    corex_ops.scatter_blocks(-staging, blocks, [layer], flag)
    assert_same_bits(layer[:, 2], -staging[0, 0])
