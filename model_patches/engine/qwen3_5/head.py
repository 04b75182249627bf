"""The LM head on our kernels."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from model_patches.blocks.projection import project
from model_patches.dispatch.table import ENGINE
from model_patches.log import say_once
from model_patches.paths import count


class CorexLogitsProcessor(LogitsProcessor):
    def _apply_head(self, lm_head: Any, hidden_states: Tensor, bias: Tensor | None) -> Tensor:
        """The one method between vLLM's gathering and scaling of logits and the product."""
        # A drafter's head may be quantized where the model is not.
        dtypes = lm_head.weight.dtype, self.head_dtype or hidden_states.dtype
        if set(dtypes) != {hidden_states.dtype} or bias is not None or hidden_states.dim() != 2:
            say_once("an LM head from {} to {} runs on vLLM's kernels".format(*dtypes))
            count("LM head", ENGINE.name)
            return super()._apply_head(lm_head, hidden_states, bias)
        (logits,), _ = project(hidden_states, [lm_head.weight], static_weights=True, step="LM head")
        return logits
