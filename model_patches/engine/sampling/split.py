"""The part of our runner that leaves the logits on their ranks, if the batch allows."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu import model_runner as stock

from model_patches import log
from model_patches.engine import patches
from model_patches.engine.qwen3_5 import ranks
from model_patches.engine.sampling.part import Part
from model_patches.engine.sampling.rules import why_logits_are_gathered

# Triton would compile vLLM's masking anew, in a request's step, for rows of another alignment.
_MASK_WORDS = 16


class SplitSampling(stock.GPUModelRunner):
    _part: Part | None = None

    def load_model(self, *args: Any, **options: Any) -> None:
        super().load_model(*args, **options)
        if (count := self.parallel_config.tensor_parallel_size) == 1:
            return
        if not hasattr(self.sampler, "takes_offers"):
            ranks.first_reason("a rank has vLLM's sampler")  # Another may have ours, and asks.
            return
        head = getattr(self.get_model(), "language_model", self.get_model()).lm_head
        # LoRA wraps the head.
        own = range(0) if self.lora_config else ranks.own_tokens(head, self.vocab_size)
        own_reason = why_logits_are_gathered(self.vllm_config, self.sampler, own)
        if reason := ranks.first_reason(own_reason):
            log.say_once(f"ranks gather whole logits: {reason}")
            return
        self._part = self.sampler.part = Part(own, self.vocab_size, count)
        self._mask_words = -(-len(own) // (32 * _MASK_WORDS)) * _MASK_WORDS
        self._own_masking = stock.StructuredOutputsWorker(
            32 * self._mask_words, self.structured_outputs_worker.mask_stride
        )

    def _own_masks(self, grammar: Any, part: Part) -> Any:
        bits = grammar.grammar_bitmask[:, part.tokens.start // 32 :][:, : self._mask_words]
        if missing := self._mask_words - bits.shape[1]:
            bits = np.pad(bits, [(0, 0), (0, missing)])
        return replace(grammar, grammar_bitmask=bits)

    def sample(self, hidden_states: Tensor, batch: Any, grammar: Any) -> Any:
        if not ((part := self._part) and self.sampler.takes_offers(batch)):
            return super().sample(hidden_states, batch, grammar)

        def own_logits(states: Tensor) -> Tensor:
            return self.model.compute_logits_local(states)[:, : len(part.tokens)]

        with (
            patches.SAMPLE_LOGITS.applied(own_logits, on=self.model_state),
            patches.GRAMMAR_MASKING.applied(self._own_masking, on=self),
        ):
            return super().sample(hidden_states, batch, grammar and self._own_masks(grammar, part))
