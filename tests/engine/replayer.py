"""Our GPU runner on the CPU, where a graph's replay calls again what was recorded.

That call keeps the batch that it was recorded with, as a graph keeps its addresses.
"""

from dataclasses import replace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.worker import cpu_worker

from model_patches.engine.steady import graphs
from model_patches.engine.steady.runner import CorexModelRunner


class _Recorder:
    def record(self, work):
        return [work]


class _Runner(CorexModelRunner, cpu_worker.CPUModelRunner):
    is_warm = True

    @property
    def _has_runs(self):
        drafts = self.speculative_config
        return not drafts or not (
            drafts.enable_adaptive_verification or drafts.uses_aux_hidden_states
        )

    def _shape_of(self, batch, graph):
        return super()._shape_of(batch, replace(graph, cg_mode=CUDAGraphMode.FULL))

    def _sample_on_device(self, state, kept):
        """A graph also keeps what the host chose, though other requests take its batch's slots."""
        batch, sampler = state.input_batch, self.sampler
        offers = kept.setdefault("offers", sampler.takes_offers(batch))
        scores = kept.setdefault("scores", sampler.get_logprobs_dims(batch.idx_mapping_np))
        choices = {"takes_offers": lambda _: offers, "get_logprobs_dims": lambda _: scores}
        with mock.patch.multiple(sampler, **choices):
            super()._sample_on_device(state, kept)

    def load_model(self, *args, **options):
        super().load_model(*args, **options)
        forward = self.model.forward
        out = torch.empty(
            self.max_num_tokens, self.model_config.get_hidden_size(), dtype=self.dtype
        )

        def keeping(**inputs):
            context = get_forward_context()

            def replay(_=None):
                with override_forward_context(context):
                    states = forward(**inputs)
                return out[: len(states)].copy_(states) if self._has_runs else states

            if self.cudagraph_manager:
                self.cudagraph_manager.run_fullgraph = replay
            return replay()

        self.model.forward = keeping


def install():
    graphs.Recorder, cpu_worker.CPUModelRunner = _Recorder, _Runner
