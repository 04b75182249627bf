"""What `corex_ops.sample` knows of each request, in tensors that never move."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from corex_ops import SamplingSettings, pack_settings
from corex_ops.sampling import WORDS, as_bits


class RequestTables:
    """vLLM's lists and counts serve as they are. Its scalars lie in host memory, in buffers that
    rotate, so these are packed anew."""

    def __init__(self, sampler: Any) -> None:
        self._requests, self._states = sampler.req_states, sampler.sampling_states
        self._bias, self._penalties, self._words = sampler.logits_processors
        slots, device = self._requests.max_num_reqs, self._requests.device
        self._settings = StagedWriteTensor((slots, WORDS), torch.int32, device)
        self._settings.gpu.copy_(pack_settings([SamplingSettings()]))
        self._seen = torch.zeros_like(self._penalties.prompt_bin_mask)
        self._resumed: list[int] = []
        self.arguments: dict[str, Any] = {
            "settings": self._settings.gpu,
            "counts": self._penalties.output_bin_counts,
            "seen": self._seen,
            "prompt_bits": self._penalties.prompt_bin_mask,
            "allowed": self._bias.allowed_token_ids.gpu,
            "bias_ids": self._bias.logit_bias_token_ids.gpu,
            "bias": self._bias.logit_bias.gpu,
            "stops": self._bias.stop_token_ids.gpu,
            "word_tokens": self._words.bad_word_token_ids.gpu,
            "word_starts": self._words.bad_word_offsets.gpu,
            "history": self._requests.all_token_ids.gpu,
        }

    def add(self, slot: int) -> None:
        """After vLLM's states have taken the request."""
        states, penalties, bias = self._states, self._penalties, self._bias
        sources = {
            "temperature": states.temperature,
            "top_p": states.top_p,
            "min_p": states.min_p,
            "repetition": penalties.repetition_penalty,
            "frequency": penalties.frequency_penalty,
            "presence": penalties.presence_penalty,
            "draft_temperature": states.draft_temperature,
            "top_k": states.top_k,
            "prompt_length": self._requests.prompt_len,
            "prefill_length": self._requests.prefill_len,
            "min_length": bias.min_lens,
            "stops_yield": bias.restore_when_all_masked,
            "allowed": bias.num_allowed_token_ids,
            "biased": bias.num_logit_bias,
            "stops": bias.num_stop_token_ids,
            "bad_words": self._words.num_bad_words,
            "seed": states.seeds,
        }
        settings = SamplingSettings(**{name: s.np[slot].item() for name, s in sources.items()})
        self._settings.stage_write(slot, 0, list(settings.words()))
        if penalties.use_penalty[slot]:
            self._seen[slot].zero_()
            if settings.prefill_length > settings.prompt_length:
                self._resumed.append(slot)

    def apply_staged_writes(self) -> None:
        """After vLLM's, which count the tokens that a resumed request already has."""
        self._settings.apply_write()
        while self._resumed:
            slot = self._resumed.pop()
            self._seen[slot] = as_bits(self._penalties.output_bin_counts[slot] > 0)

    def mark_seen(self, slots: Tensor, sampled: Tensor) -> None:
        """For tokens that the op did not draw. It does no harm to mark those that do not count."""
        for tokens in sampled.clamp(0, self._requests.vocab_size - 1).int().unbind(1):
            self._seen[slots, tokens // 32] |= 1 << tokens % 32
