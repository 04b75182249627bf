"""vLLM's GPU runner, which plays a decode step from CUDA graphs while its batch stays the same."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.v1.worker.gpu import model_runner as stock
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu_worker import Worker

from model_patches import metrics, paths
from model_patches.engine import patches
from model_patches.engine.steady.graphs import Graphs, Recorder, play
from model_patches.engine.steady.model_state import SteadyModelState
from model_patches.engine.steady.rules import say_not_recorded
from model_patches.engine.verdict import why_not_recorded

# A larger batch keeps the GPU busy for longer than the host, and its logits take more memory.
MOST_TOKENS = 16
# A recording costs about two steps of the host's time, which a short run would not repay.
STEPS_BEFORE_RECORDING = 3
_STOCK_PROCESSORS = 3  # Bias, penalties and bad words, which read nothing of a step on the host.


def _shape_of(step: Any) -> tuple[Any, ...] | None:
    """Equal for two steps of the scheduler that ask the same. None if it changes the batch."""
    changes = (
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
    if any(changes) or not step.total_num_scheduled_tokens:
        return None
    return step.num_scheduled_tokens, step.num_spec_tokens_to_schedule, step.skip_drafts


@dataclass
class _Run:
    """Steps in a row with one batch, whose tensors on the GPU stay as its first step left them."""

    shape: tuple[Any, ...]
    state: Any  # what the first step handed to sampling
    graph: Any  # names the model's CUDA graph
    steps: int = 0
    inputs: Graphs | None = None
    sampling: Graphs | None = None
    output_arguments: dict[str, Any] = field(default_factory=dict)
    copied: torch.Event | None = None  # the last output, to the host


class CorexModelRunner(stock.GPUModelRunner):
    _run: _Run | None = None
    _graph: Any = None
    is_warm = False  # vLLM warms up on steps of every kind, which nobody need hear of.

    @cached_property
    def _recorders(self) -> defaultdict[str, Recorder]:
        return defaultdict(Recorder)

    @cached_property
    def _has_runs(self) -> bool:
        """The model has logged the reasons that lie in the config."""
        with set_current_vllm_config(self.vllm_config):
            is_ours = isinstance(self.model_state, SteadyModelState)
            return is_ours and not why_not_recorded(self.vllm_config)

    def _is_recordable(self, step: Any) -> bool:
        if step.has_structured_output_requests:
            miss = "a step with structured output", "its mask comes from the host"
        elif step.total_num_scheduled_tokens > MOST_TOKENS:
            miss = f"a step of over {MOST_TOKENS} tokens", "the GPU is the slower side"
        else:
            return True
        if self.is_warm and max(step.num_scheduled_tokens.values()) <= self.decode_query_len:
            say_not_recorded(*miss)
        return False

    def add_requests(self, step: Any) -> None:
        super().add_requests(step)
        states = getattr(self.sampler, "sampling_states", None)
        if states and step.scheduled_new_reqs:
            # vLLM leaves these in host memory, where each block of its sampler waits for them.
            for values in states.temperature, states.seeds:
                values.gpu = values.gpu.clone()

    def prepare_inputs(self, step: Any, requests: Any, graph: Any, *rest: Any) -> Any:
        self._graph = graph
        return super().prepare_inputs(step, requests, graph, *rest)

    @torch.inference_mode()
    def execute_model(self, step: Any, *rest: Any, **options: Any) -> Any:
        shape = None if options.get("dummy_run") or not self._has_runs else _shape_of(step)
        shape = shape if shape and self._is_recordable(step) else None
        if self._run and self._run.shape == shape and self._follow(self._run, step):
            self._forward(self._run)
            return None
        self._run = None
        output = super().execute_model(step, *rest, **options)
        if shape and self.model_state.is_steady:
            if self._graph.cg_mode == CUDAGraphMode.FULL:
                self._run = _Run(shape, self.execute_model_state, self._graph)
            elif self.is_warm:
                say_not_recorded("a decode step", "vLLM has no whole CUDA graph for its batch")
        return output

    def _follow(self, run: _Run, step: Any) -> bool:
        """Moves the host's counts on to `step`, and says whether the run can take it."""
        batch = run.state.input_batch
        self.update_requests(step)
        computed = self.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        batch.num_computed_tokens_np = computed
        lengths = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        np.add(computed, batch.num_scheduled_tokens, out=lengths)
        return self.model_state.can_stay_steady(batch)

    def _record(self, what: str, work: Callable[[], object]) -> Graphs | None:
        try:
            return self._recorders[what].record(work)
        except RuntimeError as error:
            say_not_recorded(what, str(error).partition("\n")[0])
            return None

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
        if self.uses_inputs_embeds:
            state.prepare_inputs_embeds({}, batch, requests)
        state.prepare_inputs(batch, requests)

    def _forward(self, run: _Run) -> None:
        run.steps += 1
        batch = run.state.input_batch
        if run.steps == STEPS_BEFORE_RECORDING:
            run.inputs = self._record("a step's preparation", lambda: self._advance_inputs(batch))
        if run.inputs:
            paths.count("step's preparation", "played")
            metrics.replayed_steps.add()
            play(run.inputs)
        else:
            self._advance_inputs(batch)
        self.cudagraph_manager.run_fullgraph(run.graph)
        self.execute_model_state = run.state

    def _why_sampling_needs_the_host(self, batch: Any) -> str | None:
        sampler, drafter, rows = self.sampler, self.speculator, batch.idx_mapping_np
        if type(sampler) is not stock.Sampler or len(sampler.logits_processors) > _STOCK_PROCESSORS:
            return "the sampler or its logits processors are not vLLM's plain ones"
        if drafter and (type(drafter) is not MTPSpeculator or drafter.draft_logits is not None):
            return "the drafts are not MTP's greedy ones"
        may_use_flashinfer = sampler.use_flashinfer and not batch.num_draft_tokens
        if may_use_flashinfer and any(map(sampler.sampling_states.masks_logits, rows)):
            return "FlashInfer's top-k and top-p draw their seed on the host"
        return None

    def _record_sampling(self, run: _Run) -> None:
        if reason := self._why_sampling_needs_the_host(run.state.input_batch):
            say_not_recorded("sampling", reason)
            return
        sample = super().sample_tokens
        with patches.STEP_OUTPUT.applied(run.output_arguments.update):
            run.sampling = self._record("sampling", lambda: sample(None))
        self.execute_model_state = run.state

    @torch.inference_mode()
    def sample_tokens(self, grammar: Any) -> Any:
        run = self._run
        if run and run.steps == STEPS_BEFORE_RECORDING:
            self._record_sampling(run)
        if not (run and run.sampling):
            return super().sample_tokens(grammar)
        paths.count("step's sampling", "played")
        self.execute_model_state = None
        if run.copied:
            self.main_stream.wait_event(run.copied)  # The graph overwrites what that copy reads.
        play(run.sampling)
        fresh = {"model_runner_output": copy.copy(run.output_arguments["model_runner_output"])}
        output = stock.AsyncOutput(**run.output_arguments | fresh)
        run.copied = output.copy_event
        return output


class CorexWorker(Worker):
    def _make_model_runner(self) -> Any:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        return CorexModelRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self.model_runner.is_warm = True
        return times
