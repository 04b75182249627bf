"""vLLM's queue of transfers in one direction, with our copy in the place of its own."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.kv_offload.base import BlockIDsLoadStoreSpec, CanonicalKVCaches, DevicePointers
from vllm.v1.kv_offload.cpu.gpu_worker import SingleDirectionOffloadingHandler
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from model_patches.kv_offload import staged_copy
from model_patches.kv_offload.layout import bands_of
from model_patches.kv_offload.staged_copy import Move, StagedCopy


def pages_by_group(caches: CanonicalKVCaches) -> list[list[Tensor]]:
    """For each layer of each cache group, its pages without their padding: (blocks, bytes)."""
    return [
        [caches.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in refs]
        for refs in caches.group_data_refs
    ]


def _checked(name: str, ids: np.ndarray, count: int) -> list[int]:
    values: list[int] = ids.tolist()
    for value in values:
        if not 0 <= value < count:
            raise ValueError(f"KV offload: a {name} id is {value}; expected 0 to {count - 1}")
    return values


class BlockMajorHandler(SingleDirectionOffloadingHandler):
    """The parent starts a job after the model's stream and the job before, times and reports it."""

    def __init__(self, caches: CanonicalKVCaches, pool: Tensor, *, to_host: bool) -> None:
        self._chunks, blocks_per_chunk, _ = pool.shape
        self._pages = pages_by_group(caches)
        bands = [bands_of(pages, staged_copy.LANE_BYTES) for pages in self._pages]
        self._copy = StagedCopy(bands, pool, to_host=to_host)
        super().__init__([pool.flatten(1)], blocks_per_chunk, caches.group_data_refs, to_host)

    @property
    def staging_bytes(self) -> int:
        return self._copy.staging_bytes

    def transfer_async(
        self, job_id: int, device_ptrs: DevicePointers, cpu_spec: BlockIDsLoadStoreSpec
    ) -> bool:
        """A bad id raises before anything is copied."""
        moves = self._moves(device_ptrs, _checked("host chunk", cpu_spec.block_ids, self._chunks))
        # The parent calls this between the job's two events, and has no other hook there.
        self._swap_blocks_batch = lambda *_, **__: self._copy.enqueue(moves)
        return super().transfer_async(job_id, device_ptrs, cpu_spec)

    def _fill_direct_ops(
        self, g_idx: int, *, group_size: int, op_idx: int, **_: Any
    ) -> tuple[int, int]:
        """The parent would list each page's addresses. Only the counts of pages and bytes stay."""
        sizes = [ref.page_size_bytes for ref in self.layer_refs_per_group[g_idx]]
        return op_idx + group_size * len(sizes), group_size * sum(sizes)

    def _moves(self, pointers: DevicePointers, chunks: list[int]) -> list[Move]:
        groups = list(iter_pointer_groups(pointers, self.blocks_per_chunk))
        if len(chunks) != (needed := sum(group.n_chunks for group in groups)):
            raise ValueError(
                f"KV offload: a job names {len(chunks)} host chunks; expected {needed}"
            )
        moves, unused = [], iter(chunks)
        for group in groups:
            own = [next(unused) for _ in range(group.n_chunks)]
            if not group.n_data_refs:  # Its layers are on other ranks of a pipeline.
                continue
            places = [(chunk, block) for chunk in own for block in range(self.blocks_per_chunk)]
            # vLLM has turned the ids into addresses, unchecked. The first layer's give them back.
            layer = self._pages[group.group_idx][0]
            addresses = pointers.ptrs[group.dev_ptr_offset :][: group.group_size].astype(np.int64)
            ids = (addresses - layer.data_ptr()) // layer.stride(0)
            blocks = _checked("cache block", ids, len(layer))
            moves.append(Move(group.group_idx, blocks, places[group.skip :][: len(blocks)]))
        return moves

    def shutdown(self) -> None:
        super().shutdown()
        # The pool is unmapped next, which a live view of it would prevent.
        if hasattr(self, "_copy"):  # One handler may serve both of the worker's queues of loads.
            del self._copy
