"""vLLM's spec for offloading to host memory, whose worker copies through our kernels."""

import torch
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.kv_offload.base import CanonicalKVCaches
from vllm.v1.kv_offload.cpu.gpu_worker import CPUOffloadingWorker
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from corex_ops.support import why_no_kernels
from model_patches.kv_offload import staged_copy
from model_patches.kv_offload.handler import BlockMajorHandler, pages_by_group
from model_patches.kv_offload.layout import why_pages_do_not_fit
from model_patches.paths import FallbackError, logger, report_fallback

_STAYS_STOCK = "KV offload stays on vLLM's copy"
# The worker builds these by name, and offers no hook.
_HANDLERS = ("_store_handler", "_load_handler", "_expedited_load_handler")


def _block_bytes(caches: CanonicalKVCaches) -> int:
    return sum(tensor.page_size_bytes for tensor in caches.tensors)


class CorexOffloadingSpec(CPUOffloadingSpec):
    """The scheduler's side is the parent's. So is the pool, whose bytes only this worker reads."""

    def create_worker(self, kv_caches: CanonicalKVCaches) -> CPUOffloadingWorker:
        worker = super().create_worker(kv_caches)
        if len(kv_caches.tensors) == 1:
            logger.info("corex-ops: %s: a block is in one piece already", _STAYS_STOCK)
            return worker
        # The parent maps and pins the pool, and keeps it to its worker.
        region = worker._mmap_region
        reason = self._why_not(kv_caches, region) or self._take_over(worker, kv_caches, region)
        if reason:
            try:
                report_fallback(_STAYS_STOCK, reason)
            except FallbackError:
                worker.shutdown()  # Nobody else could unpin the pool.
                raise
        return worker

    def _why_not(self, caches: CanonicalKVCaches, region: SharedOffloadRegion | None) -> str | None:
        if reason := why_no_kernels(caches.tensors[0].tensor.device):
            return reason
        if region is None:
            return "vLLM made no single pool in host memory"
        # With async_init, no job comes until a thread has pinned it.
        if not (region.is_pinned or (self.async_init and PIN_MEMORY)):
            return "the pool in host memory is not pinned, so our copies would wait for the device"
        for pages in pages_by_group(caches):
            if reason := why_pages_do_not_fit(pages, _block_bytes(caches), staged_copy.LANE_BYTES):
                return reason
        return None

    def _take_over(
        self, worker: CPUOffloadingWorker, caches: CanonicalKVCaches, region: SharedOffloadRegion
    ) -> str | None:
        """Replaces every handler, since ours lay out the pool anew, or says why it cannot."""
        shape = self.blocks_per_chunk, _block_bytes(caches)
        chunks = region.base_tensor.view(self.num_chunks, -1)
        pool = chunks[:, : shape[0] * shape[1]].unflatten(1, shape)
        # Loads that a step waits for have a queue of their own. Without this setting none come.
        has_urgent_loads = int(self.extra_config.get("sync_load_budget_bytes", 0)) > 0
        ours: list[BlockMajorHandler] = []
        try:
            for to_host in (True, False, False) if has_urgent_loads else (True, False):
                ours.append(BlockMajorHandler(caches, pool, to_host=to_host))
        except torch.OutOfMemoryError:
            for handler in ours:
                handler.shutdown()
            return "the GPU has no memory left for staging"
        for name, handler in zip(_HANDLERS, (ours[0], ours[1], ours[-1]), strict=True):
            getattr(worker, name).shutdown()  # It holds views of the pool.
            setattr(worker, name, handler)
        logger.info(
            "corex-ops: KV offload runs on corex_block_major_kv_transfer, which joins the %d pages "
            "of a block into one copy, with %d MiB of staging on the GPU",
            len(caches.tensors),
            sum(handler.staging_bytes for handler in ours) >> 20,
        )
        return None
