"""Our copy inside vLLM's offloading worker, against plain indexing and against vLLM's copy."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.v1.kv_offload.cpu import gpu_worker

from corex_ops import _library, corex_block_major_kv_transfer
from model_patches import flags, paths
from model_patches.kv_offload import staged_copy
from tests.kv_offload.engine_side import BLOCKS, CHUNKS, HYBRID, Offloader

PACKS, SCATTERS = ("KV offload", "corex.pack_blocks"), ("KV offload", "corex.scatter_blocks")
STORED = [([3, 9, 4, 0, 7], 0), ([11], 4), ([12], 4)]
LOADED = [([20, 39, 22, 21, 30], 0), ([25], 4), ([1], 4)]
SEVEN_CHUNKS = [5, 0, 39, 2, 3, 17, 8]


def after_moving(contents, groups, sources, destinations):
    expected = contents.clone()
    for group, (source, _), (destination, _) in zip(groups, sources, destinations, strict=True):
        for tensor, size in group:
            expected[tensor, destination, :size] = contents[tensor, source, :size]
    return expected


def assert_round_trip(offloader, groups=HYBRID, **options):
    expected = after_moving(offloader.contents(), groups, STORED, LOADED)
    offloader.finish(offloader.store(STORED, SEVEN_CHUNKS))
    offloader.finish(offloader.load(LOADED, SEVEN_CHUNKS, **options))
    assert torch.equal(offloader.contents(), expected)


def test_a_round_trip_moves_each_groups_pages_and_no_padding(offloading, log):
    with Offloader(offloading) as offloader:
        assert_round_trip(offloader)
    assert paths.taken == {PACKS: 3, SCATTERS: 3}
    (line,) = log
    assert "runs on corex_block_major_kv_transfer" in line and "192 MiB of staging" in line


@st.composite
def cases(draw):
    """Some stored blocks of each group, of which a later job loads a part to other blocks."""
    layers, page = draw(st.integers(2, 5)), 32 * draw(st.integers(1, 6) | st.just(1100))
    factor = draw(st.integers(1, 3))
    sizes = st.just(page) | st.integers(1, page // 32).map(lambda units: 32 * units)
    groups = [[(tensor, page) for tensor in range(layers)]]
    for _ in range(draw(st.integers(0, 3))):
        tensors = draw(st.lists(st.integers(0, layers - 1), unique=True))
        one_size = draw(st.none() | sizes)
        groups.append([(tensor, one_size or draw(sizes)) for tensor in tensors])

    blocks = iter(draw(st.permutations(range(BLOCKS))))
    chunks = iter(draw(st.permutations(range(CHUNKS))))
    stored, store_chunks, sources, loaded, load_chunks = [], [], [], [], []
    for _ in groups:
        first, ids = draw(st.integers(0, 7)), [next(blocks) for _ in range(draw(st.integers(0, 5)))]
        chunk_of = {index: next(chunks) for index in spanned(first, len(ids), factor)}
        start = draw(st.integers(0, len(ids)))
        part = ids[start : draw(st.just(len(ids)) | st.integers(start, len(ids)))]
        stored.append((ids, first))
        store_chunks += chunk_of.values()
        sources.append((part, None))
        loaded.append(([next(blocks) for _ in part], first + start))
        load_chunks += [chunk_of[index] for index in spanned(first + start, len(part), factor)]
    lane_bytes = page * draw(st.integers(1, 3 * layers))
    jobs = (stored, store_chunks), (loaded, load_chunks)
    return (groups, page, factor), lane_bytes, jobs, sources


def spanned(first, count, factor):
    return sorted({position // factor for position in range(first, first + count)})


@given(cases())
def test_any_shape_gives_the_cache_and_the_sizes_that_vllms_copy_gives(offloading, case):
    shape, lane_bytes, (store, load), sources = case
    sizes = []
    for extra in ({}, {"spec_name": "CPUOffloadingSpec"}):
        with (
            mock.patch.object(staged_copy, "LANE_BYTES", lane_bytes),
            Offloader(offloading, *shape, **extra) as offloader,
        ):
            expected = after_moving(offloader.contents(), shape[0], sources, load[0])
            stored = offloader.finish(offloader.store(*store))
            sizes.append(stored + offloader.finish(offloader.load(*load)))
            assert torch.equal(offloader.contents(), expected)
    assert sizes[0] == sizes[1]


def test_a_job_larger_than_the_staging_goes_in_waves(offloading, monkeypatch):
    monkeypatch.setattr(staged_copy, "LANE_BYTES", 512)
    with Offloader(offloading) as offloader:
        assert_round_trip(offloader)
    # Attention's first two layers a block at a time, its third two at a time, and the two states.
    assert paths.taken == {PACKS: 5 + 3 + 2, SCATTERS: 5 + 3 + 2}


def test_a_block_stored_later_leaves_the_rest_of_its_chunk(offloading):
    nothing = ([], 0)
    with Offloader(offloading, blocks_per_chunk=3) as offloader:
        loaded = [([20, 21, 22], 3), nothing, nothing]
        expected = after_moving(offloader.contents(), HYBRID, [([4, 9, 6], 3), *loaded[1:]], loaded)
        first = offloader.store([([4, 5, 6], 3), nothing, nothing], [7])
        offloader.finish(first, offloader.store([([9], 4), nothing, nothing], [7]))
        offloader.finish(offloader.load(loaded, [7]))
        assert torch.equal(offloader.contents(), expected)


@pytest.mark.parametrize(("budget", "mebibytes"), [(0, 192), (1 << 20, 288)])
def test_a_load_that_the_step_waits_for(offloading, log, budget, mebibytes):
    with Offloader(offloading, sync_load_budget_bytes=budget) as offloader:
        assert_round_trip(offloader, expedited=True)
    assert f"{mebibytes} MiB of staging" in log[0]


@pytest.mark.parametrize("direction", ["store", "load"])
@pytest.mark.parametrize(
    ("block", "chunks", "message"),
    [
        (BLOCKS, [0, 1], "cache block id is 40; expected 0 to 39"),
        (-1, [0, 1], "cache block id is -1; expected 0 to 39"),
        (5, [0, CHUNKS], "host chunk id is 40; expected 0 to 39"),
        (5, [0, -1], "host chunk id is -1; expected 0 to 39"),
        (5, [0], "names 1 host chunks; expected 2"),
    ],
)
def test_a_bad_id_is_an_error_before_any_copy(offloading, direction, block, chunks, message):
    with Offloader(offloading) as offloader:
        with pytest.raises(ValueError, match=message):
            getattr(offloader, direction)([([2], 0), ([], 0), ([block], 0)], chunks)
        assert not paths.taken and not offloader.worker.get_finished()
        assert_round_trip(offloader)


def test_a_launch_that_fails_is_a_failed_job(offloading):
    with Offloader(offloading) as offloader:
        with mock.patch.object(corex_block_major_kv_transfer, "pack", side_effect=RuntimeError):
            job = offloader.store(STORED, SEVEN_CHUNKS)
        offloader.worker.wait({job})
        assert [result.success for result in offloader.worker.get_finished()] == [False]
        assert_round_trip(offloader)


def test_no_view_of_the_pool_outlives_it(offloading):
    with Offloader(offloading) as offloader:
        region = offloader.worker._mmap_region
        assert_round_trip(offloader)
    assert region.mmap_obj is None


@pytest.mark.parametrize(
    ("obstacle", "groups", "reason"),
    [
        ((_library, "LOAD_ERROR", "the library is missing"), HYBRID, "the library is missing"),
        ((gpu_worker, "host_register", lambda *_: False), HYBRID, "is not pinned"),
        ((staged_copy, "LANE_BYTES", 128), HYBRID, "exceeds the staging buffer of 128"),
        (
            (staged_copy.StagedCopy, "__init__", mock.Mock(side_effect=torch.OutOfMemoryError)),
            HYBRID,
            "no memory left for staging",
        ),
        (None, [*HYBRID[:2], [(0, 150)]], "150 bytes are not aligned"),
        (None, [*HYBRID[:2], [(0, 256)] * 4], "take 1024 bytes, and host memory has 768"),
    ],
)
def test_what_our_copy_cannot_take_stays_on_vllms(
    offloading, monkeypatch, log, obstacle, groups, reason
):
    if obstacle:
        monkeypatch.setattr(*obstacle)
    with pytest.raises(paths.FallbackError, match=reason):
        Offloader(offloading, groups)
    monkeypatch.setattr(flags, "_COREX_STRICT", False)
    with Offloader(offloading, groups) as offloader:
        assert_round_trip(offloader, groups)
    (line,) = log
    assert "stays on vLLM's copy" in line and reason in line and not paths.taken


def test_a_block_of_one_page_is_left_to_vllm_and_is_no_fallback(offloading, log):
    groups = [group[:1] for group in HYBRID]
    with Offloader(offloading, groups) as offloader:
        assert_round_trip(offloader, groups)
    assert "in one piece already" in log[0] and not paths.taken


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("direction", ["store", "load"])
def test_a_job_follows_the_models_stream_and_the_host_does_not_wait(
    offloading, monkeypatch, direction
):
    monkeypatch.setattr(staged_copy, "LANE_BYTES", 1024)
    with Offloader(offloading) as offloader:
        assert_round_trip(offloader)
        before = offloader.contents()
        for tensor in offloader.tensors * 2:  # Loading this kernel later would wait.
            tensor.bitwise_not_()

        torch.cuda._sleep(1 << 30)  # about half a second
        for tensor in offloader.tensors:
            tensor.bitwise_not_()
        submit, blocks = getattr(offloader, direction), STORED if direction == "store" else LOADED
        job = submit(blocks, SEVEN_CHUNKS)
        assert not offloader.worker.get_finished() and not torch.cuda.current_stream().query()
        offloader.finish(job)

        if direction == "store":
            offloader.finish(offloader.load(LOADED, SEVEN_CHUNKS))
            expected = after_moving(~before, HYBRID, STORED, LOADED)
        else:
            expected = ~before
            for group, (ids, _) in zip(HYBRID, LOADED, strict=True):
                for tensor, size in group:
                    expected[tensor, ids, :size] = before[tensor, ids, :size]
        assert torch.equal(offloader.contents(), expected)
