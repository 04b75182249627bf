"""The half of our runner that plays a decode step's LM head, sampling and drafting from graphs."""

import copy
from collections.abc import Hashable
from functools import cached_property, partial
from typing import Any

import torch
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.worker.gpu import model_runner as stock

from model_patches.engine import patches
from model_patches.engine.qwen3_5.drafter import CorexMtpSpeculator
from model_patches.engine.sampling.split import SplitSampling
from model_patches.engine.steady.addresses import Masks
from model_patches.engine.steady.recordings import Kept, Recordings
from model_patches.engine.steady.rules import MOST_TOKENS, say_not_recorded


class RecordedSampling(SplitSampling):
    _shape: Hashable | None = None  # of this step's batch, if it can be recorded
    _samplings: Recordings
    _copied: torch.Event | None = None  # the last recorded output, to the host
    _is_recording = False

    @cached_property
    def _masks(self) -> Masks:
        return Masks(MOST_TOKENS, self.vocab_size, self.device)

    @cached_property
    def _records_sampling(self) -> bool:
        drafter, reason = self.speculator, None
        if not hasattr(self.sampler, "graph_key"):
            reason = "vLLM's sampler runs"
        elif self.lora_config:
            reason = "LoRA's kernels are chosen on the host"
        elif drafter and not (isinstance(drafter, CorexMtpSpeculator) and drafter.is_greedy):
            reason = "the drafts are not MTP's greedy ones"
        elif drafter and not drafter.drafts_in_graphs:
            reason = "the drafter's attention backend needs the host between drafts"
        if reason:
            say_not_recorded("sampling", reason)
        return not reason

    def _get_num_drafted_and_verified(self, input_batch: Any) -> Any:
        """Without these the scheduler counts all that it scheduled, as is right for MTP."""
        if self._is_recording:
            return None, None
        return super()._get_num_drafted_and_verified(input_batch)

    def _sample_on_device(self, state: Any, kept: Kept) -> None:
        """vLLM's own sampling and drafting, but for its copies to the host."""
        # The recordings' pool never shrinks, and would grow anew for each larger batch.
        rows = next_power_of_2(state.input_batch.num_tokens)
        torch.empty((rows, self.vocab_size), dtype=torch.float32, device=self.device)
        self.execute_model_state, self._is_recording = state, True
        try:
            with (
                patches.replaced(self, "kv_connector", stock.NO_OP_KV_CONNECTOR),
                patches.STEP_OUTPUT.applied(lambda **output: kept.update(output=output)),
                patches.DRAFTS_TO_HOST.applied(lambda *given: kept.update(drafts=given[-1])),
            ):
                super().sample_tokens(None)
        finally:
            self._is_recording = False

    def _play_sampling(self, state: Any) -> Any:
        batch, kept = state.input_batch, None
        if requests := self.sampler.graph_key(batch):
            if self._copied:  # The graph overwrites what that copy reads.
                self.main_stream.wait_event(self._copied)
            drafts, is_steady = state.num_spec_tokens_to_schedule, self.model_state.is_steady
            kind = self._shape, requests, drafts, is_steady
            kept = self._samplings.play(kind, partial(self._sample_on_device, state))
        if kept is None:
            self.execute_model_state = state
            return super().sample_tokens(None)
        self.execute_model_state = None
        header = copy.copy(kept["output"]["model_runner_output"])
        header.req_ids = batch.req_ids
        connector = self.kv_connector
        fresh = {"model_runner_output": header}
        fresh["take_kv_transfer_results"] = connector.transfer_results_taker()
        # The drafter's work is already in the stream, so the connector has nothing to put off.
        output = stock.AsyncOutput(**kept["output"] | fresh)
        header.kv_connector_output = connector.post_forward(state.finished_req_ids)
        self._copied = output.copy_event
        if "drafts" in kept:
            self.draft_tokens_handler.set_draft_tokens(batch, kept["drafts"])
        return connector.add_kv_checksums(output)

    @torch.inference_mode()
    def sample_tokens(self, grammar: Any) -> Any:
        state = self.execute_model_state
        if not (state and self._shape and self._records_sampling):
            return super().sample_tokens(grammar)
        if not (grammar and grammar.structured_output_request_ids):
            return self._play_sampling(state)
        self.sampler.grammar = self._masks.upload(grammar, state.input_batch)
        try:
            return self._play_sampling(state)
        finally:
            self.sampler.grammar = None
