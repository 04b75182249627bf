"""The two architectures that the plugin overrides. Loading, vision and caches are stock's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models import qwen3_next
from vllm.models import qwen3_5 as stock

from corex_ops.support import why_no_kernels
from model_patches import path_table
from model_patches.blocks.projection import project
from model_patches.paths import logger, report_fallback
from model_patches.qwen3_5.attention import CorexAttention, why_attention_stays_stock
from model_patches.qwen3_5.layer import STOCK_MODULE, CorexDecoderLayer, CorexRmsNorm
from model_patches.qwen3_5.ownership import reasons_to_stay_stock
from model_patches.qwen3_5.rules import model_in_engine
from model_patches.qwen3_5.sampler_warmup import start_compiling_sampler


class CorexLogitsProcessor(LogitsProcessor):
    def _apply_head(self, lm_head: Any, hidden_states: Tensor, bias: Tensor | None) -> Tensor:
        """The one method between vLLM's gathering and scaling of logits and the product."""
        is_plain = bias is None and self.head_dtype in (None, hidden_states.dtype)
        if not is_plain or hidden_states.dim() != 2:
            return super()._apply_head(lm_head, hidden_states, bias)
        (logits,), _ = project(hidden_states, [lm_head.weight], static_weights=True, step="LM head")
        return logits


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _build(model: torch.nn.Module, config: VllmConfig, construct: Callable[[], None]) -> None:
    """Runs stock's constructor, with our parts in it if they serve this engine."""
    device: torch.device = config.device_config.device
    if reasons := reasons_to_stay_stock(config):
        logger.info("corex-ops: every layer stays vLLM's own: %s", "; ".join(reasons))
        return construct()
    if device.type == "cuda" and (reason := why_no_kernels(device)):
        report_fallback("every layer stays vLLM's own", reason)
        return construct()

    if device.type == "cuda":
        start_compiling_sampler(config)

    # Stock's constructors name these classes directly, and offer no hook.
    # Its other backends for a GPU reorder w13 at load, keeping the shape, and Triton's does not.
    backend = "triton" if device.type == "cuda" else config.kernel_config.moe_backend
    engine_attends = why_attention_stays_stock(config)
    attention = qwen3_next.Attention if engine_attends else CorexAttention
    with (
        _replaced(qwen3_next, "Attention", attention),
        _replaced(STOCK_MODULE, "Qwen3_5DecoderLayer", CorexDecoderLayer),
        _replaced(STOCK_MODULE, "Qwen3_5RMSNorm", CorexRmsNorm),
        _replaced(STOCK_MODULE, "LogitsProcessor", CorexLogitsProcessor),
        _replaced(config.kernel_config, "moe_backend", backend),
    ):
        construct()
    layers = [module for module in model.modules() if isinstance(module, CorexDecoderLayer)]
    for layer, following in pairwise(layers):
        layer.upcoming_weight = following.first_weight

    sites = model_in_engine(
        config.model_config.hf_text_config.to_dict(),
        config.parallel_config.tensor_parallel_size,
        device,
        config.model_config.dtype,
    )
    if device.type == "cuda":
        sites = sites._replace(engine_attends=engine_attends)
    logger.info("%s", path_table.render(sites))


class Qwen3_5MoeForCausalLM(stock.Qwen3_5MoeForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        construct = super().__init__
        _build(self, vllm_config, lambda: construct(vllm_config=vllm_config, prefix=prefix))


class Qwen3_5MoeForConditionalGeneration(stock.Qwen3_5MoeForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "model") -> None:
        construct = super().__init__
        _build(self, vllm_config, lambda: construct(vllm_config=vllm_config, prefix=prefix))
