"""The tests' engine, with what shows where a prompt's cache came from. Runs in a subprocess."""

import time

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from model_patches import paths
from model_patches.kv_offload import staged_copy
from tests.engine.probe import Probe


class OffloadProbe(Probe):
    """The scheduler and the worker are in this process."""

    def __init__(self, model, options):
        staged_copy.LANE_BYTES = 2 << 20  # A tiny model's prompt then reuses each lane.
        super().__init__(model, options)

    def counted_answer(self, prompt, forced):
        """Also gives the paths that the answer took, once its transfers have ended."""
        before = paths.taken.copy()
        answer = self.answer(prompt, len(forced), forced=forced)
        self._finish_transfers()
        ran = paths.taken - before
        return answer | {"ran": {f"{step}: {name}": count for (step, name), count in ran.items()}}

    def _finish_transfers(self):
        """`LLM` stops stepping with its last request, where a server would go on."""
        client, deadline = self.llm.llm_engine.engine_core, time.monotonic() + 20
        core = client.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            assert time.monotonic() < deadline, "the engine still has transfers to finish"
            client.get_output()

    @torch.inference_mode()
    def wipe_gpu_cache(self):
        """Forgets the GPU's prefixes and zeroes their bytes, so that only a load can bring them."""
        assert self.llm.reset_prefix_cache(), "some blocks are still in use"
        caches = get_kv_transfer_group().connector_worker._kv_caches
        for cache in caches.tensors:
            cache.tensor.zero_()
        return {
            "tensors": [list(cache.tensor.shape) for cache in caches.tensors],
            "pages": [[ref.page_size_bytes for ref in refs] for refs in caches.group_data_refs],
        }
