import math

import pytest
import torch

from model_patches import blocks, flags, paths
from model_patches.blocks import paged_attention as block
from model_patches.dispatch import table
from tests.ops.paged import FP8_TYPES, Batch
from tests.tensors import Maker, assert_close, assert_same_bits

KERNEL, GATHER = "_USE_COREX_FUSED_PAGED_PREFILL", "_USE_COREX_PAGED_KV_GATHER"
# The flags to turn off, the path that this leaves, and the kernels that it runs.
PATHS = {
    "kernel": ([], table.PAGED_ATTENTION, {"write_kv", "paged_attention"}),
    "gather": ([KERNEL], table.GATHER_SDPA, {"write_kv", "gather_kv"}),
    "torch": ([KERNEL, GATHER], table.TORCH, set()),
    "stock": (["_USE_COREX"], table.TORCH, set()),
}


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    for name in PATHS[request.param][0]:
        monkeypatch.setattr(flags, name, False)
    monkeypatch.setattr(flags, "_COREX_STRICT", True)
    return PATHS[request.param][1:]


@pytest.mark.parametrize("layout", ["corex", "interleaved"])
def test_the_flags_pick_the_path(device, dtype, path, layout, monkeypatch):
    ran = set()
    for name in ("write_kv", "gather_kv", "paged_attention"):
        op = getattr(block.corex_ops, name)
        monkeypatch.setattr(
            block.corex_ops, name, lambda *a, op=op, **k: ran.add(op.__name__) or op(*a, **k)
        )
    make = Maker(device, dtype)
    batch = Batch(make, [1, 0, 4], [12, 0, 9], layout)
    for cache in batch.pages.caches:
        cache.fill_(math.nan)
    for blocks_held, (key, value) in zip(batch.tables, batch.cached, strict=True):
        block.store_kv(
            key, value, *batch.pages.caches, make.ints(batch.pages.slots(blocks_held, len(key)))
        )
    assert_close(block.attend_paged(**batch.arguments), batch.expected()[0])
    assert (paths.taken, ran) == ({("attention", path[0].name): 1}, path[1])


def test_odd_interleaved_pages(device, dtype, path):
    batch = Batch(Maker(device, dtype), [5], [1057], block_size=1056, tables=[[3, 1]])
    assert_close(block.attend_paged(**batch.arguments), batch.expected()[0])


def test_pages_are_shared_with_gdn_state(device, path):
    noisy, clean = (
        Batch(Maker(device, torch.float32), [1, 1, 0, 15], [9, 1, 0, 15], filler=filler).arguments
        for filler in ("noise", 0.0)
    )
    assert_same_bits(block.attend_paged(**noisy), block.attend_paged(**clean))


@pytest.mark.parametrize("length", [1, 15])
def test_impossible_lengths_are_errors(path, length):
    batch = Batch(Maker("cpu", torch.float32), [2], [5])
    with pytest.raises(ValueError, match=f"lengths holds {length}; expected"):
        block.attend_paged(**batch.arguments | {"lengths": torch.tensor([length])})


def test_sdpa_takes_a_long_prompt_in_bounded_chunks(device, monkeypatch):
    sdpa, scores = block.F.scaled_dot_product_attention, []

    def counting(query, key, *args, **kwargs):
        scores.append(query[..., 0].numel() * key.shape[-2])
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(flags, KERNEL, False)
    monkeypatch.setattr(block, "MAX_SCORES", 2000)
    monkeypatch.setattr(block.F, "scaled_dot_product_attention", counting)
    batch = Batch(Maker(device, torch.bfloat16), [38], [45])
    assert_close(block.attend_paged(**batch.arguments), batch.expected()[0])
    assert len(scores) > 1
    assert max(scores) <= 2000


@pytest.mark.parametrize("off", [[], [KERNEL], [KERNEL, GATHER]], ids=["kernel", "gather", "torch"])
def test_compiles_as_one_graph(device, off, monkeypatch):
    for name in off:
        monkeypatch.setattr(flags, name, False)
    make = Maker(device, torch.float32)
    batch = Batch(make, [3], [9])
    (key, value), slots = batch.cached[0], make.ints(batch.pages.slots(batch.tables[0], 9))
    pool = torch.full_like(batch.pages.caches[0]._base, math.nan)

    def step(pool):
        caches = dict(key_cache=pool.transpose(1, 2)[..., :32])
        caches |= dict(value_cache=pool.transpose(1, 2)[..., 32:])
        block.store_kv(key, value, *caches.values(), slots)
        return block.attend_paged(**{**batch.arguments, **caches})

    torch.compiler.reset()
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(pool)
    assert_close(out, batch.expected()[0])


@pytest.mark.parametrize("size", [32, 256])
def test_a_decode_step_with_graph_padding(device, dtype, path, size):
    batch = Batch(Maker(device, dtype), [1, 1, 0, 0], [70, 1, 0, 0], size=size)
    query = batch.arguments["query"]
    padded = {"query": torch.cat([query, torch.full_like(query, math.nan)])}
    out = block.attend_paged(**batch.arguments | padded, is_decode=True)
    assert_close(out[:2], batch.expected()[0])
    assert not out[2:].any()


@pytest.mark.parametrize("fp8", FP8_TYPES)
def test_an_fp8_cache_on_each_path(device, path, fp8):
    batch = Batch(Maker(device, torch.float32), [1, 0, 4], [12, 0, 9], fp8=fp8)
    scales = blocks.CacheScales(*map(batch.arguments.pop, batch.scales))
    assert_close(block.attend_paged(**batch.arguments, scales=scales), batch.expected()[0])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("queries", "fp8"), [(1, None), *((2, fp8) for fp8 in FP8_TYPES[:1])])
@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_the_block_takes_one_op_only_on_the_kernels_path(
    device, path, compiles, queries, fp8, kind
):
    flags._COREX_STRICT = not compiles  # A compiled gather falls back.
    make = Maker(device, torch.float32)
    norms = make(32, scale=0.2), make(32, scale=0.2), 1e-6
    w = blocks.AttentionWeights(make.matrix(512, 48), *norms, make.matrix(48, 192), make(20, 8))
    x, positions = make(queries + 2, 48), make.ints([*range(12 - queries, 12), 0, 0])

    def step(run, attend_of):
        batch = Batch(Maker(device, torch.float32), [queries, 1, 0], [12, 1, 0], "corex", fp8=fp8)
        block_table, lengths, scale, starts = list(batch.arguments.values())[3:7]
        first, second = map(batch.pages.slots, batch.tables[:2], [12, 1])
        sequences = make.ints([*first[-queries:], *second, -1]), block_table, lengths, scale, starts
        scales = blocks.CacheScales(**batch.scales)
        decode = blocks.PagedDecode(*batch.pages.caches, *sequences, queries, scales)
        if kind == "prefill":
            decode = decode._replace(slots=decode.slots[:-1], queries=1, has_prompts=True)
        out = run(x, w, positions, attend_of(decode))[0]
        return out, *(cache.float() for cache in batch.pages.caches)

    torch.compiler.reset()
    compiled = torch.compile(blocks.attention_block, fullgraph=True, backend="aot_eager")
    out = step(compiled if compiles else blocks.attention_block, lambda decode: decode)
    name = f"corex.attention_{kind}" if path[0] == table.PAGED_ATTENTION else table.STEPS.name
    assert paths.taken[f"attention {kind}", name] == 1
    expected = step(blocks.attention_block, lambda decode: decode.attend)
    for one, other in zip(out, expected, strict=True):
        assert_close(one.nan_to_num(), other.nan_to_num())
