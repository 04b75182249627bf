"""Moves blocks one way between the cache and host memory, through a fixed amount of staging."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from corex_ops.compat import corex_block_major_kv_transfer as transfer
from model_patches import paths
from model_patches.kv_offload.layout import Band, as_halves

# A lane is a stream with its own staging. One keeps the link busy while the other's kernels run.
LANES = 2
LANE_BYTES = 48 << 20  # two blocks of 35B-A3B


class Move(NamedTuple):
    group: int
    blocks: list[int]  # in the cache
    places: list[tuple[int, int]]  # for each, a chunk of the pool and a block within it


class _Wave(NamedTuple):
    """As many blocks of a band as one lane holds."""

    band: Band
    first: int  # among the blocks of all the moves
    places: list[tuple[int, int]]


class StagedCopy:
    """`groups` are each cache group's bands, and `pool` is (chunks, blocks, bytes), pinned."""

    def __init__(self, groups: Sequence[Sequence[Band]], pool: Tensor, *, to_host: bool) -> None:
        self._groups, self._pool, self._to_host = groups, pool, to_host
        band = next(band for bands in groups for band in bands)
        self._device = device = band.layers[0].device
        self._runtime = torch.get_device_module(device)
        # Reading this would wait for the device, so callers check the ids on the host.
        self._error_flag = torch.zeros(1, dtype=torch.int32, device=device)
        self._staging = torch.empty(LANES, LANE_BYTES, dtype=torch.int8, device=device)
        # The link stands still while a kernel queues behind the model's.
        self._streams = [self._runtime.Stream(priority=-1) for _ in range(LANES)]
        # A first launch loads the kernel and a first upload allocates, and both can wait.
        with self._lanes([0], LANES) as ids:
            rows = self._rows(0, band, 1)
            transfer.pack(band.layers, ids, _by_layer(rows, band), self._error_flag, 1)

    @property
    def staging_bytes(self) -> int:
        return self._staging.numel()

    def enqueue(self, moves: Sequence[Move]) -> None:
        """Orders the moves as if they ran on the current stream, and returns at once."""
        waves = list(self._waves(moves))
        blocks = [block for move in moves for block in move.blocks]
        with self._lanes(blocks, min(LANES, len(waves))) as ids:
            for wave, lane in zip(waves, cycle(range(LANES))):
                with self._runtime.stream(self._streams[lane]):
                    rows = self._rows(lane, wave.band, len(wave.places))
                    (self._store if self._to_host else self._load)(wave, ids[wave.first :], rows)

    def _waves(self, moves: Sequence[Move]) -> Iterator[_Wave]:
        first = 0
        for move in moves:
            for band in self._groups[move.group]:
                most = self._staging.shape[1] // band.size
                for start in range(0, len(move.blocks), most):
                    yield _Wave(band, first + start, move.places[start : start + most])
            first += len(move.blocks)

    @contextmanager
    def _lanes(self, blocks: list[int], count: int) -> Iterator[Tensor]:
        """Forks `count` lanes from the current stream, and gives them `blocks` on the device.

        All join through the first, which owns the ids, so that their memory is not reused early.
        """
        caller = self._runtime.current_stream()
        first, others = self._streams[0], self._streams[1:count]
        on_host = torch.tensor(blocks, dtype=torch.int32, device="cpu")
        if self._device.type != "cpu":
            on_host = on_host.pin_memory()
        first.wait_stream(caller)
        try:
            with self._runtime.stream(first):
                ids = on_host.to(self._device, non_blocking=True)
                for other in others:
                    other.wait_stream(first)
                yield ids
        finally:
            for other in others:
                first.wait_stream(other)
            caller.wait_stream(first)

    def _rows(self, lane: int, band: Band, count: int) -> Tensor:
        return self._staging[lane, : count * band.size].view(count, band.size)

    def _pairs(self, wave: _Wave, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each staged block with its place. vLLM may pin each chunk apart, so none are joined."""
        span = slice(wave.band.offset, wave.band.offset + wave.band.size)
        for row, (chunk, block) in enumerate(wave.places):
            yield rows[row], self._pool[chunk, block, span]

    def _store(self, wave: _Wave, ids: Tensor, rows: Tensor) -> None:
        band = wave.band
        transfer.pack(band.layers, ids, _by_layer(rows, band), self._error_flag, len(rows))
        paths.taken["KV offload", "corex.pack_blocks"] += 1
        for staged, pooled in self._pairs(wave, rows):
            pooled.copy_(staged, non_blocking=True)

    def _load(self, wave: _Wave, ids: Tensor, rows: Tensor) -> None:
        band = wave.band
        for staged, pooled in self._pairs(wave, rows):
            staged.copy_(pooled, non_blocking=True)
        transfer.scatter(_by_layer(rows, band), ids, band.layers, self._error_flag, len(rows))
        paths.taken["KV offload", "corex.scatter_blocks"] += 1


def _by_layer(rows: Tensor, band: Band) -> Tensor:
    return as_halves(rows.view(len(rows), len(band.layers), -1))
