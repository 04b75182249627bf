"""Gives vLLM's runner our samplers, and mends its fault under speculation for prompts of one token.

The scheduler pads such a prompt with placeholder drafts if others are decoding. The runner then
prefills all of those tokens, which leaves the placeholders in the GDN states for good. This can go
once vLLM treats the prompt as it does the last token of a longer one.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.model_executor.layers.mamba.abstract import MambaBase

from model_patches import log
from model_patches.engine.sampling.rules import why_not_our_sampler
from model_patches.engine.steady.model_state import SteadyModelState


class CorexModelState(SteadyModelState):
    def custom_sampler(self, sampler: Any) -> tuple[Any, Any] | None:
        if reason := why_not_our_sampler(self.vllm_config, sampler):
            log.say_once(f"vLLM's sampler runs: {reason}")
            return None
        from model_patches.engine.sampling import samplers  # It needs names that 0.35 may lack.

        return samplers.replacing(sampler, self.vllm_config.speculative_config)

    def preprocess_state(
        self, input_batch: Any, block_tables: tuple[Tensor, ...], kv_cache_config: Any, *rest: Any
    ) -> None:
        """Verifies the padded prompt as a decode instead, from a state of zeros."""
        super().preprocess_state(input_batch, block_tables, kv_cache_config, *rest)
        drafts = input_batch.num_draft_tokens_per_req
        as_decode = input_batch.prefill_runs_as_decode_np
        if drafts is None or as_decode is None:
            return
        layers = self.vllm_config.compilation_config.static_forward_context
        for row in np.flatnonzero(input_batch.is_prefilling_np & (drafts > 0) & ~as_decode):
            as_decode[row] = True
            for group, table in zip(kv_cache_config.kv_cache_groups, block_tables, strict=True):
                for name in group.layer_names:
                    if isinstance(layer := layers.get(name), MambaBase):
                        for pool in layer.kv_cache:
                            pool.index_fill_(0, table[row, :1].long(), 0)
