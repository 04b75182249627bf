"""The tests' engine, with what shows where a prompt's cache came from. Runs in a subprocess."""

import time

import torch

from tests.engine.probe import Probe


class OffloadProbe(Probe):
    """The scheduler and the worker are in this process."""

    def settled_answer(self, prompt, forced):
        """Returns once the answer's transfers have ended."""
        answer = self.answer(prompt, len(forced), forced=forced)
        self._finish_transfers()
        return answer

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
        for cache in self._own_runner().kv_caches:
            for tensor in cache if isinstance(cache, list | tuple) else [cache]:
                tensor.zero_()
