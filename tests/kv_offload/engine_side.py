"""A hybrid cache and an offloading worker over it, as vLLM's connector sets them up."""

import uuid
from itertools import count

import torch
from vllm.v1.kv_offload import config
from vllm.v1.kv_offload.base import (
    CanonicalKVCacheRef,
    CanonicalKVCaches,
    CanonicalKVCacheTensor,
    GPULoadStoreSpec,
)
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from model_patches.kv_offload import selection

BLOCKS, CHUNKS = 40, 40
# For each group, the tensor and the unpadded size of each layer's page: attention, then GDN.
HYBRID = [[(0, 256), (1, 256), (2, 256)], [(0, 160), (1, 160), (2, 160)], [(0, 160), (1, 160)]]


def offloading_config(block_bytes, groups, blocks_per_chunk, extra):
    sizes = ["world_size", "local_world_size", "tp_size", "pp_size", "pcp_size", "dcp_size"]
    chunk_bytes = -(-block_bytes * blocks_per_chunk // 4096) * 4096
    return config.OffloadingConfig(
        groups=tuple(config.OffloadingGroupConfig(16, (), index) for index in range(groups)),
        worker_kv_bytes_per_block=block_bytes,
        enable_kv_cache_events=False,
        extra_config={"cpu_bytes_to_use": CHUNKS * chunk_bytes} | extra,
        engine_id=uuid.uuid4().hex,
        model=config.OffloadingModelConfig("model", "bfloat16"),
        cache=config.OffloadingCacheConfig(16, blocks_per_chunk),
        parallel=config.OffloadingParallelConfig(
            **dict.fromkeys(sizes, 1),
            rank=0,
            data_parallel_index=0,
            data_parallel_size=1,
            data_parallel_rank_local=None,
            is_parallelism_agnostic=False,
        ),
    )


class Offloader:
    """A job is, for each group, its blocks and the position of the first in their request."""

    def __init__(self, device, groups=HYBRID, page=256, blocks_per_chunk=1, **extra):
        layers = 1 + max(tensor for group in groups for tensor, _ in group)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randint(-128, 128, (layers, BLOCKS, page), generator=generator)
        # Each has a storage of its own, as in vLLM's extensible cache.
        self.tensors = [layer.to(device, torch.int8) for layer in noise]
        self.caches = CanonicalKVCaches(
            [CanonicalKVCacheTensor(tensor, page) for tensor in self.tensors],
            [[CanonicalKVCacheRef(*ref) for ref in group] for group in groups],
        )
        selection.install()
        extra = {"spec_name": selection.SPEC_NAME} | extra
        self.spec = OffloadingSpecFactory.create_spec(
            offloading_config(layers * page, len(groups), blocks_per_chunk, extra)
        )
        self.worker, self._job_ids = self.spec.create_worker(self.caches), count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.worker.shutdown()

    def _pointers(self, job):
        blocks = [block for ids, _ in job for block in ids]
        spec = GPULoadStoreSpec(blocks, [len(ids) for ids, _ in job], [first for _, first in job])
        return resolve_device_pointers(spec, self.caches)

    def store(self, job, chunks):
        job_id = next(self._job_ids)
        assert self.worker.submit_store(job_id, self._pointers(job), CPULoadStoreSpec(chunks))
        return job_id

    def load(self, job, chunks, **options):
        job_id, source = next(self._job_ids), CPULoadStoreSpec(chunks)
        assert self.worker.submit_load(job_id, source, self._pointers(job), **options)
        return job_id

    def finish(self, *job_ids):
        """The bytes that each job reports."""
        self.worker.wait(set(job_ids))
        results = self.worker.get_finished()
        assert [(result.job_id, result.success) for result in results] == [
            (job_id, True) for job_id in job_ids
        ]
        return [result.transfer_size for result in results]

    def contents(self):
        return torch.stack(self.tensors).cpu()
