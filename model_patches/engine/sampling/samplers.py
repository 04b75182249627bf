"""The two classes that vLLM's runner calls: one for steps without drafts, and one for the rest."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler, get_max_chunk_logits

import corex_ops
from corex_ops.reference.logit_edits import masked
from corex_ops.support import may_read_values
from model_patches import log, paths
from model_patches.dispatch.table import ENGINE, SAMPLE
from model_patches.engine.sampling import rules
from model_patches.engine.sampling.grammar import Grammar
from model_patches.engine.sampling.merging import merged
from model_patches.engine.sampling.part import Part
from model_patches.engine.sampling.requests import RequestTables
from model_patches.engine.steady.addresses import hold_still


class CorexSampler(Sampler):
    grammar: Grammar | None = None  # for every call, of the rejection sampler too, while it is set
    part: Part | None = None  # whose logits a call gets in place of whole ones, if `takes_offers`

    def __init__(self, stock: Sampler, has_adaptive_drafts: bool) -> None:
        self.__dict__.update(vars(stock))  # Its states take a megabyte a request.
        self._has_adaptive_drafts = has_adaptive_drafts
        self._tables = RequestTables(self)
        self._arrivals: dict[int, Any] = {}
        self._scores_processed = self.logprobs_mode in PROCESSED_LOGPROBS_MODES
        # vLLM compiles its kernels and measures their memory on its own requests, which come first.
        self._warms_stock = rules.may_refuse_requests(self) or self._scores_processed

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        self._arrivals[req_idx] = sampling_params

    def apply_staged_writes(self) -> None:
        """The runner calls this while the GPU waits for the prompt. It can wait until that runs."""

    def _admit(self, slot: int, params: Any) -> None:
        if "warmup" not in self.req_states.index_to_req_id.get(slot, "warmup"):
            self._warms_stock = False
        if params.logit_bias:
            params = copy.copy(params)
            params.logit_bias = dict(sorted(params.logit_bias.items()))
        super().add_request(slot, params)
        self._tables.add(slot)

    def _admit_arrivals(self) -> None:
        if not self._arrivals:
            return
        for slot, params in self._arrivals.items():
            self._admit(slot, params)
        self._arrivals.clear()
        super().apply_staged_writes()
        self._tables.apply_staged_writes()
        hold_still(self.logprob_token_ids_state.num_token_ids)

    def _left_to_vllm(self, batch: Any) -> dict[str, np.ndarray]:
        """For each reason that holds, which of the batch's requests it holds for."""
        self._admit_arrivals()
        reasons = rules.requests_left_to_vllm(self, batch.idx_mapping_np)
        is_large = len(batch.logits_indices) > get_max_chunk_logits(self.req_states.vocab_size)
        if is_large and self._scores_processed and self.get_logprobs_dims(batch.idx_mapping_np):
            reasons["their processed logits would take over a gigabyte"] = np.ones(
                batch.num_reqs, bool
            )
        return reasons

    def takes_offers(self, batch: Any) -> bool:
        """Whether each rank's best tokens are enough. All ranks hold the same requests."""
        if not self.part or self._left_to_vllm(batch) or self._warms_stock:
            return False
        slots, states = batch.idx_mapping_np, self.sampling_states
        keeps_few = states.top_k.np[slots] <= self.part.most_top_k
        is_greedy = states.temperature.np[slots] == 0
        return bool((keeps_few | is_greedy).all()) and not self.get_logprobs_dims(slots)

    def graph_key(self, batch: Any) -> Hashable | None:
        """None if vLLM's sampler takes a request. Else all that a CUDA graph of the call holds,
        but for the addresses of the logits, the batch's tensors and the grammar's."""
        if self._left_to_vllm(batch):
            return None
        scores = self.get_logprobs_dims(batch.idx_mapping_np)
        sizes = batch.num_reqs, len(batch.logits_indices), batch.num_draft_tokens > 0
        return (
            *sizes,
            self.grammar is not None,
            self.takes_offers(batch),
            scores and (scores, *batch.cu_num_logits_np.tolist()),
        )

    def __call__(self, logits: Tensor, input_batch: Any) -> SamplerOutput:
        return self.run(logits, input_batch, partial(super().__call__, input_batch=input_batch))

    def run(
        self, logits: Tensor, batch: Any, stock: Callable[[Tensor], SamplerOutput], **options: Any
    ) -> SamplerOutput:
        """`stock` is vLLM's way from logits to the same output. `options` are for the op."""
        # The LM head has run since the op's other inputs were written, unless requests arrive now.
        options["static_inputs"] = not self._arrivals
        if not (reasons := self._left_to_vllm(batch)):
            if self._warms_stock and may_read_values(logits):
                stock(logits)
            return self._sample(logits, batch, options)
        for reason in reasons:
            log.say_once(f"vLLM's sampler takes some requests: {reason}")
        paths.count("sampling", ENGINE.name)
        is_theirs = np.logical_or.reduce(list(reasons.values()))
        # vLLM accepts drafts by another rule, and a seed's text must not depend on its neighbours.
        ours = None if is_theirs.all() else self._sample(logits, batch, options)
        theirs = stock(self._masked(logits))
        self._tables.mark_seen(batch.idx_mapping, theirs.sampled_token_ids)
        return merged(theirs, ours, is_theirs, batch) if ours else theirs

    def _sample(self, logits: Tensor, batch: Any, options: dict[str, Any]) -> SamplerOutput:
        arguments = self._tables.arguments | self._masks_for(logits) | options
        arguments |= {"slots": batch.idx_mapping, "positions": batch.positions}
        arguments["indices"] = batch.logits_indices
        if self.part and logits.shape[1] == len(self.part.tokens):
            sampled, num_sampled, num_rejected, _ = self.part.sample(logits, **arguments)
            return SamplerOutput(sampled, None, None, num_sampled, num_rejected)
        paths.count("sampling", SAMPLE.name)
        scores = self.get_logprobs_dims(batch.idx_mapping_np)
        processed = None
        if scores and self._scores_processed:
            processed = logits.new_empty(logits.shape, dtype=torch.float32)
        sampled, num_sampled, num_rejected, tokens = corex_ops.sample(
            logits, processed=processed, **arguments
        )
        logprobs = None
        if scores:
            scored = self._masked(logits) if processed is None else processed
            logprobs = self._logprobs(scored, tokens, batch, *scores)
        nans = get_num_nans(logits) if self.compute_nans else None
        return SamplerOutput(sampled, logprobs, nans, num_sampled, num_rejected)

    def _masks_for(self, logits: Tensor) -> dict[str, Any]:
        if self.grammar is None:
            return {}
        return {"bitmask": self.grammar.bitmask, "mask_rows": self.grammar.rows[: len(logits)]}

    def _masked(self, logits: Tensor) -> Tensor:
        """As the runner would have handed them over."""
        return masked(logits, **self._masks_for(logits)) if self.grammar else logits

    def _logprobs(self, logits: Tensor, tokens: Tensor, batch: Any, best: int, named: int) -> Any:
        starts = None
        if len(logits) != batch.num_reqs:
            is_on_device = self._has_adaptive_drafts
            starts = (
                batch.cu_num_logits.clone() if is_on_device else batch.cu_num_logits_np.tolist()
            )
        return compute_topk_scores(
            logits,
            best,
            tokens,
            starts,
            self.logprob_token_ids_state,
            batch.expanded_idx_mapping,
            named,
            logits_mode=self.logprobs_mode.endswith("logits"),
        )


class CorexRejectionSampler(RejectionSampler):
    sampler: CorexSampler

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> SamplerOutput:
        return self.sampler.run(
            logits,
            input_batch,
            partial(super().__call__, input_batch=input_batch, draft_logits=draft_logits),
            max_drafts=self.num_speculative_steps,
            starts=input_batch.cu_num_logits,
            token_ids=input_batch.input_ids,
            draft_logits=None if draft_logits is None else draft_logits.values,
            rates=self.synthetic_conditional_rates,
        )


def replacing(stock: Sampler, drafting: Any) -> tuple[CorexSampler, CorexRejectionSampler | None]:
    """`drafting` is the engine's speculative config, if it has one."""
    sampler = CorexSampler(stock, bool(drafting and drafting.enable_adaptive_verification))
    return sampler, drafting and CorexRejectionSampler(sampler, drafting, stock.req_states.device)
