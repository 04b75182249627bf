"""The LM head on our kernels."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from model_patches.blocks.projection import project
from model_patches.dispatch.table import ENGINE
from model_patches.engine.quantization.methods import CorexLinearMethod
from model_patches.log import say_once
from model_patches.paths import count


class CorexLogitsProcessor(LogitsProcessor):
    def _apply_head(self, lm_head: Any, hidden_states: Tensor, bias: Tensor | None) -> Tensor:
        """The one method between vLLM's gathering and scaling of logits and the product."""
        method, wanted = lm_head.quant_method, self.head_dtype or hidden_states.dtype
        if type(method) is CorexLinearMethod:
            weight: Any = method.weight_of(lm_head)
            if wanted != hidden_states.dtype:
                raise ValueError(f"head_dtype is {wanted}, which needs an unquantized LM head")
            is_ours, held = True, weight.format
        else:
            # A drafter's head may be quantized where the model is not.
            weight = getattr(lm_head, "weight", None)
            held = type(method).__name__ if weight is None else weight.dtype
            is_ours = held == wanted == hidden_states.dtype
        if not is_ours or bias is not None or hidden_states.dim() != 2:
            say_once(f"an LM head from {held} to {wanted} runs on vLLM's kernels")
            count("LM head", ENGINE.name)
            return super()._apply_head(lm_head, hidden_states, bias)
        (logits,), _ = project(hidden_states, [weight], static_weights=True, step="LM head")
        return logits
