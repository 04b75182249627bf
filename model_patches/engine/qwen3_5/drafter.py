"""vLLM's MTP drafter, with the cheap draft head."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from corex_ops import planner
from model_patches import flags, log, paths
from model_patches.blocks.draft_head import MOST_TOKENS, SCALED_COLUMNS, DraftHead
from model_patches.engine.qwen3_5 import ranks
from model_patches.engine.qwen3_5.head import CorexLogitsProcessor
from model_patches.engine.verdict import WHOLE_DRAFT_HEAD


class CorexMtpSpeculator(MTPSpeculator):
    _head: DraftHead | None = None
    _is_stale = False

    @property
    def is_greedy(self) -> bool:
        """Then nothing reads a draft's logits, nor a request's temperature and seed."""
        return not (self.use_draft_logits or self.use_acceptance_estimator)

    @property
    def drafts_in_graphs(self) -> bool:
        """Otherwise attention's metadata is built for each draft, from lengths on the host."""
        return self.num_speculative_steps == 1 or self.supports_decode_metadata_update

    def _weight(self) -> Tensor:
        return self.model.lm_head.weight[: len(self._own_ids())]

    def _own_ids(self) -> range:
        return ranks.own_tokens(self.model.lm_head, self.vocab_size)

    def _why_exact(self) -> str | None:
        head = self.model.lm_head
        is_plain = type(head) is ParallelLMHead or head is self.model.model.embed_tokens
        dtype = head.weight.dtype if hasattr(head, "weight") else None
        conditions = {
            "VLLM_USE_COREX_DRAFT_HEAD is off": not flags._USE_COREX_DRAFT_HEAD,
            "VLLM_USE_COREX_LINEAR is off": not flags._USE_COREX_LINEAR,
            "its logits are needed": not self.is_greedy,
            "it is quantized or adapted": not is_plain or dtype != self.dtype,
            "a rank has only its padding": is_plain and not self._own_ids(),
            f"the hidden size is no multiple of {SCALED_COLUMNS}": self.hidden_size
            % SCALED_COLUMNS,
            "there are no tensor-core kernels for this chip and dtype": self.device.type == "cuda"
            and not planner.has_tensor_cores(self.device, self.dtype),
        }
        return next((reason for reason, holds in conditions.items() if holds), None)

    def load_model(self, target_model: Any) -> None:
        """The runner counts what is allocated here among the weights, before it sizes the cache."""
        super().load_model(target_model)
        is_ours = isinstance(self.model.logits_processor, CorexLogitsProcessor)
        reason = ranks.first_reason(self._why_exact() if is_ours else "a rank has vLLM's layers")
        if not is_ours:
            return
        if reason:
            log.say_once(f"{WHOLE_DRAFT_HEAD}: {reason}")
            return
        self._head = DraftHead(self._weight())
        # vLLM calls the first after its own updates. A trainer may call `load_weights` itself.
        self.model.refresh_derived_weights = self._follow_weights
        target_model.when_loading = self._mark_stale

    def _mark_stale(self) -> None:
        self._is_stale = True

    def _follow_weights(self) -> None:
        assert self._head
        self._head.follow(self._weight())
        self._is_stale = False

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if self._is_stale:
            self._follow_weights()

    def sample_draft(self, hidden_states: Tensor, *rest: Any, **options: Any) -> Tensor:
        if self._head is None or len(hidden_states) > MOST_TOKENS:
            return super().sample_draft(hidden_states, *rest, **options)
        paths.count("draft head", "corex.best_rows")
        ids, scores = self._head.best_tokens(hidden_states, self._weight())
        if self.model.lm_head.tp_size == 1:
            return ids
        return ranks.best_of_all(ids + self._own_ids().start, scores)

    def _copy_request_inputs(
        self, num_reqs: int, idx_mapping: Tensor, temperature: Tensor, seeds: Tensor, **options: Any
    ) -> None:
        if self.is_greedy:  # A tensor's copy onto itself launches nothing.
            temperature, seeds = self.temperature, self.seeds
        super()._copy_request_inputs(num_reqs, idx_mapping, temperature, seeds, **options)
