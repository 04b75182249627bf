"""The attention and KV modules, called by the keywords of their contracts."""

import math

import pytest
import torch

import corex_ops
from corex_ops import corex_block_major_kv_transfer as transfer
from corex_ops import corex_fused_paged_prefill, corex_paged_kv_gather
from corex_ops.compat import ix_unified_bridge as bridge
from tests.ops.paged import Batch, corex_caches
from tests.tensors import Maker, assert_close, assert_same_bits


@pytest.fixture
def make(device, dtype):
    return Maker(device, dtype, "spaced")


def caches_of(batch):
    return dict(zip(("key_cache", "value_cache"), corex_caches(*batch.pages.caches), strict=True))


def test_the_cache_layout_is_the_contracts(make):
    x, size = 16 // make.dtype.itemsize, 24
    key_cache, value_cache = make(3, 2, size // x, 4, x), make(3, 2, size, 4)
    key, value = make(2, 2, size), make(2, 2, size)
    expected_keys, expected_values = key_cache.clone(), value_cache.clone()
    expected_keys[2, :, :, 1], expected_values[2, :, :, 1] = key[1].reshape(2, -1, x), value[1]
    bridge.reshape_and_cache(
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slot_mapping=make.ints([-1, 9], torch.int64),
    )
    assert_same_bits(key_cache, expected_keys)
    assert_same_bits(value_cache, expected_values)


@pytest.mark.parametrize("length", [0, 17])
def test_gather(make, length):
    batch = Batch(make, [1], [length], "corex")
    key, value = corex_paged_kv_gather.gather(
        **caches_of(batch), block_table=make.ints(batch.tables[0]), seq_len=length
    )
    assert key.is_contiguous() and value.is_contiguous()
    assert_same_bits(key, batch.cached[0][0].permute(1, 2, 0).float())
    assert_same_bits(value, batch.cached[0][1].transpose(0, 1).float())


@pytest.mark.parametrize(("count", "context"), [(5, 0), (11, 17), (0, 3)])
def test_fused_paged_prefill(make, count, context):
    batch = Batch(make, [count], [context], "corex")
    before = [cache.clone() for cache in batch.pages.caches]
    results = corex_fused_paged_prefill.forward(
        query=batch.arguments["query"],
        key_new=batch.new["new_key"],
        value_new=batch.new["new_value"],
        **caches_of(batch),
        block_table=make.ints(batch.tables[0]),
        context_len=context,
        scale=batch.arguments["scale"],
    )
    for actual, expected in zip(results, batch.expected(with_new=True), strict=True):
        assert_close(actual, expected)
    for cache, old in zip(batch.pages.caches, before, strict=True):
        assert_same_bits(cache, old)


@pytest.mark.parametrize("length", [-1, 15])
def test_a_length_that_the_table_cannot_hold_is_refused(device, length):
    make = Maker(device, torch.float16)
    batch = Batch(make, [2], [5], "corex")
    cached = *caches_of(batch).values(), make.ints(batch.tables[0]), length
    with pytest.raises(ValueError, match=f"seq_len is {length}; expected 0 to 14"):
        corex_paged_kv_gather.gather(*cached)
    with pytest.raises(ValueError, match=f"context_len is {length}; expected 0 to 14"):
        corex_fused_paged_prefill.forward(batch.arguments["query"], *batch.new.values(), *cached, 1)


@pytest.mark.parametrize("causal", [True, False])
def test_flash_attn_prefill(make, causal):
    batch = Batch(make, [4, 0, 9], [13, 2, 9], "corex")
    a, output = batch.arguments, make(13, 6, 32)
    bridge.flash_attn_prefill(
        query=a["query"],
        **caches_of(batch),
        output=output,
        block_tables=a["block_table"],
        cu_seq_q=a["starts"],
        cu_seq_k=make.ints([0, 13, 15, 24]),
        max_seq_q=9,
        max_seq_k=13,
        is_causal=causal,
        scale=a["scale"],
    )
    assert_close(output, batch.expected(causal)[0])


def test_paged_attention(make):
    batch = Batch(make, [1, 1, 1], [13, 0, 9], "corex")
    a, output = batch.arguments, make(3, 6, 32)
    arguments = dict(
        output=output,
        query=a["query"],
        **caches_of(batch),
        num_kv_heads=2,
        scale=a["scale"],
        block_tables=a["block_table"],
        context_lens=a["lengths"],
        block_size=7,
        max_context_len=13,
    )
    bridge.paged_attention(**arguments)
    assert_close(output, batch.expected(causal=False)[0])
    for name, wrong, message in (
        ("block_size", 16, "block_size is 16; expected 7"),
        ("context_lens", a["lengths"][:2], r"context_lens has shape \(2\)"),
        ("num_kv_heads", 6, "num_kv_heads is 6; expected 2"),
        ("output", make(2, 3, 6, 32), r"output has shape \(2, 3, 6, 32\)"),
        ("key_cache", a["value_cache"], "key_cache has shape"),
        ("value_cache", a["value_cache"], "value_cache has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            bridge.paged_attention(**arguments | {name: wrong})


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("shape", ["flat", "heads", "batched", "batch last"])
def test_rotary_embedding(make, is_neox, shape):
    qkv, positions, cos_sin = make(6, 5, 16), make.ids(9, 6, dtype=torch.int64), make(9, 8)
    expected = qkv.clone()
    corex_ops.rotary_embedding(expected[:, :3], expected[:, 3:4], positions, cos_sin, is_neox)
    heads = qkv[:, :3], qkv[:, 3:4]
    if shape != "heads":
        qkv = qkv.contiguous()
        heads = qkv.view(6, 80)[:, :48], qkv.view(6, 80)[:, 48:64]
    if "batch" in shape:
        positions, *heads = (x.unflatten(0, (2, 3)) for x in (positions, *heads))
    if shape == "batch last":
        positions, *heads = (x.transpose(0, 1) for x in (positions, *heads))
    arguments = dict(positions=positions, query=heads[0], key=heads[1], cos_sin_cache=cos_sin)
    with pytest.raises(ValueError, match="whole heads of head_size=24"):
        bridge.rotary_embedding(**arguments, head_size=24, is_neox=is_neox)
    bridge.rotary_embedding(**arguments, head_size=16, is_neox=is_neox)
    assert_same_bits(qkv, expected)


def test_blocks_go_to_the_host_pool_and_back(make):
    layers, flag = [make(2, 5, 12) for _ in range(3)], make.ints([0])
    expected, staging = torch.stack(layers), make(4, 3, 2, 12).fill_(math.nan)
    pool = Maker("cpu", make.dtype, "padded")(6, 3, 2, 12)
    expected_pool, slots = pool.clone(), torch.tensor([5, 0, 99])
    expected_pool[[5, 0]] = expected[:, :, [4, 1]].permute(2, 0, 1, 3).cpu()
    expected[:, :, [0, 2]] = expected[:, :, [4, 1]]

    ids = make.ints([4, 1, 99])
    transfer.pack(layers=layers, source_blocks=ids, staging=staging, error_flag=flag, count=2)
    assert staging[2:].isnan().all()
    transfer.cpu_scatter(staging=staging.cpu(), pool=pool, destination_blocks=slots, count=2)
    assert_same_bits(pool, expected_pool)

    host = torch.zeros(4, 3, 2, 12, dtype=make.dtype)
    transfer.cpu_gather(pool=pool, source_blocks=slots, staging=host, count=2)
    back, ids = host.to(make.device), make.ints([0, 2, 99])
    transfer.scatter(staging=back, destination_blocks=ids, layers=layers, error_flag=flag, count=2)
    assert_same_bits(torch.stack(layers), expected)
    transfer.check_error(error_flag=flag)


def test_a_bad_block_sets_the_flag_and_it_stays_set(device):
    make = Maker(device, torch.float16)
    layers, staging, flag = [make(2, 5, 8)], make(2, 1, 2, 8), make.ints(0)
    with pytest.raises(ValueError, match="count is 3; expected 0 to 2"):
        transfer.pack(layers, make.ints([5, 1, 0]), staging, flag, 3)
    transfer.pack(layers, make.ints([5, 1]), staging, flag, 2)
    assert_same_bits(staging[1, 0], layers[0][:, 1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match="error_flag is set"):
            transfer.check_error(flag)


@pytest.mark.parametrize("bad", [-1, 3])
def test_the_host_copies_check_every_id_first(bad):
    pool, staging, ids = torch.ones(3, 2, 2, 4), torch.zeros(2, 2, 2, 4), torch.tensor([0, bad])
    with pytest.raises(ValueError, match=f"source_blocks holds {bad}; expected 0 to 2"):
        transfer.cpu_gather(pool, ids, staging, 2)
    with pytest.raises(ValueError, match=f"destination_blocks holds {bad}; expected 0 to 2"):
        transfer.cpu_scatter(staging, pool, ids, 2)
    assert pool.all() and not staging.any()
