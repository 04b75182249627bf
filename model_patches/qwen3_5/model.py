"""The architectures that the plugin overrides. Loading, vision and caches are stock's."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models import qwen3_next
from vllm.models import qwen3_5 as stock

from corex_ops.support import why_no_kernels
from model_patches import flags, path_table
from model_patches.blocks.projection import project
from model_patches.paths import ENGINE, InvarianceError, count, logger, report_fallback
from model_patches.quantization.admission import expert_slices
from model_patches.quantization.formats import UnsupportedVariant
from model_patches.quantization.stream import Tensors
from model_patches.quantization.vllm_config import CorexQuantConfig
from model_patches.qwen3_5.attention import CorexAttention
from model_patches.qwen3_5.layer import STOCK_MODULE, CorexDecoderLayer, CorexRmsNorm
from model_patches.qwen3_5.sampler_warmup import start_compiling_sampler
from model_patches.rules.engine import (
    reasons_to_stay_stock,
    why_attention_stays_stock,
    why_head_stays_stock,
)
from model_patches.sites import model_in_engine


@cache
def _log_stock_head(weights: torch.dtype, logits: torch.dtype) -> None:
    logger.info("corex-ops: an LM head from %s to %s runs on vLLM's kernels", weights, logits)


class CorexLogitsProcessor(LogitsProcessor):
    def _apply_head(self, lm_head: Any, hidden_states: Tensor, bias: Tensor | None) -> Tensor:
        """The one method between vLLM's gathering and scaling of logits and the product."""
        # A drafter's head may be quantized where the model is not.
        dtypes = lm_head.weight.dtype, self.head_dtype or hidden_states.dtype
        if set(dtypes) != {hidden_states.dtype} or bias is not None or hidden_states.dim() != 2:
            _log_stock_head(*dtypes)
            count("LM head", ENGINE.name)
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


_OUR_PARTS = {
    "Qwen3_5DecoderLayer": CorexDecoderLayer,
    "Qwen3_5RMSNorm": CorexRmsNorm,
    "LogitsProcessor": CorexLogitsProcessor,
    # Without this, stock's layers do not leave their all-reduce to the next norm.
    "flashinfer_trtllm_fused_allreduce_norm": None,
}


def _stays_stock(config: VllmConfig, is_drafter: bool, variant: list[str]) -> bool:
    device: torch.device = config.device_config.device
    reasons = "; ".join(variant + reasons_to_stay_stock(config))
    missing = why_no_kernels(device) if device.type == "cuda" else None
    if flags._BATCH_INVARIANT and (
        cause := reasons
        or missing
        or why_attention_stays_stock(config)
        or why_head_stays_stock(config)
    ):
        raise InvarianceError(f"VLLM_BATCH_INVARIANT needs corex-ops' layers, but {cause}")
    if reasons:
        part = "the MTP drafter" if is_drafter else "every layer"
        logger.info("corex-ops: %s stays vLLM's own: %s", part, reasons)
    elif missing:
        report_fallback("every layer stays vLLM's own", missing)
    return bool(reasons or missing)


def _log_paths(config: VllmConfig, quantized: CorexQuantConfig | None) -> None:
    device, model, parallel = (
        config.device_config.device,
        config.model_config,
        config.parallel_config,
    )
    text, ranks = model.hf_text_config.to_dict(), parallel.tensor_parallel_size
    plan = quantized.plan if quantized else None
    sites = model_in_engine(text, ranks, device, model.dtype, expert_slices(parallel), plan)
    sites = sites._replace(verifies_drafts=config.speculative_config is not None)
    if parallel.data_parallel_size > 1:
        sites = sites._replace(mlp=sites.mlp._replace(engine_has_kernel=False))
    if device.type == "cuda":
        sites = sites._replace(engine_attends=why_attention_stays_stock(config))
    logger.info("%s", path_table.render(sites))
    if config.lora_config:
        logger.info("corex-ops: in a batch with an adapter, LoRA's targets run on vLLM's kernels")


@contextmanager
def _our_parts(config: VllmConfig, quantized: CorexQuantConfig | None) -> Iterator[None]:
    """Stock's constructors name these classes directly, and offer no hook."""
    with ExitStack() as stack:
        for module in STOCK_MODULE, sys.modules[stock.Qwen3_5MTP.__module__]:
            for name in _OUR_PARTS.keys() & vars(module):
                stack.enter_context(_replaced(module, name, _OUR_PARTS[name]))
        if not why_attention_stays_stock(config):
            stack.enter_context(_replaced(qwen3_next, "Attention", CorexAttention))
        if config.device_config.device.type == "cuda":
            # Its other backends reorder w13 at load, keeping the shape, and Triton's does not.
            stack.enter_context(_replaced(config.kernel_config, "moe_backend", "triton"))
        if quantized:
            stack.enter_context(_replaced(config, "quant_config", quantized))
        yield


class _WithOurLayers:
    """Runs stock's constructor, with our parts in it if they serve this engine."""

    modules: Callable[[], Iterator[torch.nn.Module]]
    _quantized: CorexQuantConfig | None = None

    def __init__(self, *, vllm_config: VllmConfig, prefix: str | None = None) -> None:
        arguments = {"vllm_config": vllm_config} | ({} if prefix is None else {"prefix": prefix})
        is_drafter = isinstance(self, stock.Qwen3_5MTP)
        quantized, variant = None, []
        try:
            quantized = vllm_config.quant_config and CorexQuantConfig(vllm_config, is_drafter)
        except UnsupportedVariant as reason:
            variant = [str(reason)]
        if _stays_stock(vllm_config, is_drafter, variant):
            super().__init__(**arguments)
            return
        if is_drafter:
            cause = why_attention_stays_stock(vllm_config)
            but = f", with vLLM's attention: {cause}" if cause else ""
            logger.info("corex-ops: the MTP drafter runs on our layers%s", but)
        else:
            _log_paths(vllm_config, quantized)
            if vllm_config.device_config.device.type == "cuda":
                start_compiling_sampler(vllm_config)
        with _our_parts(vllm_config, quantized):
            super().__init__(**arguments)
        if quantized:
            self._quantized = quantized
            quantized.log_widened()
        layers = [module for module in self.modules() if isinstance(module, CorexDecoderLayer)]
        for layer, following in pairwise(layers):
            layer.upcoming_weight = following.first_weight
        if vllm_config.device_config.device.type == "cuda" and not is_drafter:
            # The runner takes its state's class from any model that has this attribute.
            from model_patches.qwen3_5.model_state import CorexModelState

            self.get_model_state_cls = lambda: CorexModelState

    def load_weights(self, weights: Tensors) -> set[str]:
        model: Any = self
        held = self._quantized.as_held(model, weights) if self._quantized else weights
        return super().load_weights(held)  # type: ignore[misc]


class Qwen3_5MoeForCausalLM(_WithOurLayers, stock.Qwen3_5MoeForCausalLM):
    pass


class Qwen3_5MoeForConditionalGeneration(_WithOurLayers, stock.Qwen3_5MoeForConditionalGeneration):
    pass


class Qwen3_5MoeMTP(_WithOurLayers, stock.Qwen3_5MoeMTP):
    pass


class Qwen3_5ForCausalLM(_WithOurLayers, stock.Qwen3_5ForCausalLM):
    pass


class Qwen3_5ForConditionalGeneration(_WithOurLayers, stock.Qwen3_5ForConditionalGeneration):
    pass


class Qwen3_5MTP(_WithOurLayers, stock.Qwen3_5MTP):
    pass
