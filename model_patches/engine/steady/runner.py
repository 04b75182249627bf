"""vLLM's GPU runner, which plays a decode step from CUDA graphs while its batch stays the same."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.v1.worker.gpu import model_runner as stock
from vllm.v1.worker.gpu_worker import Worker

from model_patches import flags, metrics
from model_patches.engine import patches
from model_patches.engine.qwen3_5.drafter import CorexMtpSpeculator
from model_patches.engine.steady.addresses import FirstBatches, hold_still
from model_patches.engine.steady.model_state import SteadyModelState
from model_patches.engine.steady.recordings import Recordings
from model_patches.engine.steady.rules import MOST_TOKENS, say_not_recorded
from model_patches.engine.steady.sampling import RecordedSampling
from model_patches.engine.verdict import why_not_recorded


def _demand_of(step: Any) -> tuple[Any, ...]:
    return step.num_scheduled_tokens, step.num_spec_tokens_to_schedule, step.skip_drafts


def _changes_the_batch(step: Any) -> bool:
    return any(
        (
            step.scheduled_new_reqs,
            step.finished_req_ids,
            step.preempted_req_ids,
            *step.scheduled_cached_reqs.new_block_ids,
            step.new_block_ids_to_zero,
            step.kv_cache_block_copies,
            step.scheduled_encoder_inputs,
            step.encoder_input_updates,
            step.free_encoder_mm_hashes,
        )
    )


class _Run(NamedTuple):
    """Steps in a row with one batch, whose tensors on the GPU stay as its first step left them."""

    demand: tuple[Any, ...]
    state: Any  # what the first step handed to sampling
    graph: Any  # names the model's CUDA graph


class CorexModelRunner(RecordedSampling):
    _run: _Run | None = None
    _graph: Any = None
    is_warm = False  # vLLM warms up on steps of every kind, which nobody need hear of.

    def __init__(self, *args: Any, **options: Any) -> None:
        with patches.MTP_DRAFTER.applied(CorexMtpSpeculator):
            super().__init__(*args, **options)
        self._forget_recordings()

    def _forget_recordings(self) -> None:
        self._run, self._batches = None, FirstBatches()
        self._preparations = Recordings("step's preparation")
        self._samplings = Recordings("step's sampling")

    def capture_model(self, *args: Any, **options: Any) -> int:
        self._forget_recordings()
        return super().capture_model(*args, **options)

    def shutdown(self) -> None:
        """The recordings would hold on to vLLM's pool of graphs."""
        super().shutdown()
        self._forget_recordings()

    @cached_property
    def _has_runs(self) -> bool:
        """The model has logged the reasons that lie in the config."""
        with set_current_vllm_config(self.vllm_config):
            is_ours = isinstance(self.model_state, SteadyModelState)
            return is_ours and not why_not_recorded(self.vllm_config)

    def add_requests(self, step: Any) -> None:
        super().add_requests(step)
        if step.scheduled_new_reqs:
            hold_still(self.req_states.prefill_len)

    def _shape_of(self, batch: Any, graph: Any) -> Hashable | None:
        if not (self.is_warm and flags._USE_COREX_STEADY_STEPS and self._has_runs):
            return None
        counts = batch.num_scheduled_tokens
        if batch.has_prefill or counts.min() != counts.max():
            return None
        if batch.num_tokens > MOST_TOKENS:
            say_not_recorded(f"a step of over {MOST_TOKENS} tokens", "its logits are too large")
        elif graph.cg_mode != CUDAGraphMode.FULL:
            say_not_recorded("a decode step", "vLLM has no whole CUDA graph for its batch")
        elif len(batch.logits_indices) == batch.num_tokens:
            return graph, batch.num_reqs, batch.num_tokens
        return None

    def prepare_inputs(self, step: Any, requests: Any, graph: Any, *rest: Any) -> Any:
        batch = super().prepare_inputs(step, requests, graph, *rest)
        self._graph, self._shape = graph, self._shape_of(batch, graph)
        if self._shape:
            self._batches.move_in(self._shape, batch)
        return batch

    @torch.inference_mode()
    def execute_model(self, step: Any, *rest: Any, **options: Any) -> Any:
        if self._run and not options.get("dummy_run") and self._follow(self._run, step):
            self._forward(self._run, step)
            return None
        self._run = self._shape = None
        output = super().execute_model(step, *rest, **options)
        if self._shape and self.model_state.has_reusable_metadata:
            state = self.execute_model_state._replace(finished_req_ids=set())
            self._run = _Run(_demand_of(step), state, self._graph)
        return output

    def _follow(self, run: _Run, step: Any) -> bool:
        """Moves the host's counts on to `step`, and says whether the run can take it."""
        if _demand_of(step) != run.demand or _changes_the_batch(step):
            return False
        batch = run.state.input_batch
        self.draft_tokens_handler.begin_step(step)
        self.update_requests(step)
        computed = self.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        batch.num_computed_tokens_np = computed
        batch.has_structured_output_reqs = step.has_structured_output_requests
        lengths = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        np.add(computed, batch.num_scheduled_tokens, out=lengths)
        self.model_state.is_steady = self.model_state.can_stay_steady(batch)
        return self.model_state.is_steady

    def _advance_inputs(self, batch: Any) -> None:
        """The part of the runner's preparation whose results change from step to step."""
        requests, state = self.req_states, self.model_state
        rows, starts = batch.idx_mapping, batch.query_start_loc
        buffers = self.input_buffers
        stock.prepare_pos_seq_lens(
            rows, starts, requests.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
        )
        stock.combine_sampled_and_draft_tokens(
            buffers.input_ids,
            rows,
            requests.last_sampled_tokens,
            starts,
            batch.seq_lens,
            requests.prefill_len.gpu,
            requests.draft_tokens,
            batch.cu_num_logits,
            len(batch.logits_indices),
            state.num_new_sampled_tokens_per_step,
        )
        padded = batch.num_tokens_after_padding
        self.block_tables.compute_slot_mappings(rows, starts, batch.positions, padded)
        state.pass_on_accepted(batch)
        state.prepare_inputs(batch, requests)
        if not self.lora_config:
            self._embed(batch)

    def _embed(self, batch: Any) -> None:
        if self.uses_inputs_embeds:
            self.model_state.prepare_inputs_embeds({}, batch, self.req_states)

    def _activate_adapters(self, batch: Any) -> None:
        """Adding another adapter between two steps can move the batch's own."""
        counts = batch.num_scheduled_tokens, np.diff(batch.cu_num_logits_np)
        adapters = self.lora_state.make_lora_inputs(batch.req_ids, batch.idx_mapping_np, *counts)
        self._set_active_loras(*adapters)

    def _forward(self, run: _Run, step: Any) -> None:
        batch, connector = run.state.input_batch, self.kv_connector
        if hasattr(connector, "handle_preemptions"):  # In vLLM 0.35, `pre_forward` does that.
            connector.handle_preemptions(step)
        if self._preparations.play(self._shape, lambda _: self._advance_inputs(batch)) is None:
            self._advance_inputs(batch)
        else:
            metrics.replayed_steps.add()
        if self.lora_config:
            self._activate_adapters(batch)
            self._embed(batch)
        connector.pre_forward(step, batch, attn_metadata=self.model_state.reuse_metadata(batch))
        self.cudagraph_manager.run_fullgraph(run.graph)
        connector.finish_forward()
        self.execute_model_state = run.state


class CorexWorker(Worker):
    def _make_model_runner(self) -> Any:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        return CorexModelRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self.model_runner.is_warm = True
        return times
