"""The architectures that the plugin overrides. Loading and vision are stock's."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.models import qwen3_5 as stock

from model_patches import log, metrics, path_table
from model_patches.dispatch.config import ConfigError
from model_patches.engine import patches, verdict
from model_patches.engine.config import metrics_folder
from model_patches.engine.quantization.vllm_config import CorexQuantConfig
from model_patches.engine.qwen3_5 import gdn_rings
from model_patches.engine.qwen3_5.attention import CorexAttention
from model_patches.engine.qwen3_5.head import CorexLogitsProcessor
from model_patches.engine.qwen3_5.layer import (
    STOCK_MODULE,
    CorexDecoderLayer,
    CorexRmsNorm,
    hand_over_norms,
)
from model_patches.engine.qwen3_5.loading import CheckedLoad
from model_patches.engine.rules import (
    stock_drafter,
    why_attention_stays_stock,
    why_plain_experts_stay_stock,
    why_states_stay_plain,
)
from model_patches.engine.steady.rules import say_not_recorded
from model_patches.paths import report_fallback
from model_patches.quantization.stream import Tensors

_OUR_PARTS = {
    patches.DECODER_LAYER: CorexDecoderLayer,
    patches.NORM: CorexRmsNorm,
    patches.LOGITS_PROCESSOR: CorexLogitsProcessor,
    patches.FUSED_ALL_REDUCE: None,
}


class _WithoutInvariance:
    VLLM_BATCH_INVARIANT = False

    def __getattr__(self, name: str) -> Any:
        return getattr(envs, name)


@contextmanager
def _our_parts(config: VllmConfig, quantized: CorexQuantConfig | None) -> Iterator[None]:
    with ExitStack() as stack:
        for module in STOCK_MODULE, sys.modules[stock.Qwen3_5MTP.__module__]:
            for patch, part in _OUR_PARTS.items():
                if hasattr(module, patch.name):
                    stack.enter_context(patch.applied(part, on=module))
        stack.enter_context(patches.GDN_VARIABLES.applied(_WithoutInvariance()))
        if not why_attention_stays_stock(config):
            stack.enter_context(patches.ATTENTION.applied(CorexAttention))
        if config.device_config.device.type == "cuda" and not why_plain_experts_stay_stock(config):
            stack.enter_context(patches.MOE_BACKEND.applied("triton", on=config.kernel_config))
        if quantized:
            stack.enter_context(patches.QUANT_CONFIG.applied(quantized, on=config))
        yield


def _report_target(config: VllmConfig, found: verdict.Verdict) -> None:
    metrics.start(metrics_folder(config), is_accelerated=not found.reasons)
    if reasons := "; ".join(found.reasons):
        log.refuse_if_required(reasons)
        if found.is_fallback:
            report_fallback("every layer stays vLLM's own", reasons)
        else:
            log.logger.info("corex-ops: every layer stays vLLM's own: %s", reasons)
        return
    log.logger.info("%s", path_table.render(verdict.sites_of(config, found.quantized)))
    if config.lora_config:
        log.say_once(verdict.LORA_TARGETS)
    parts = verdict.stock_experts, stock_drafter, verdict.whole_draft_head, verdict.plain_states
    for part in filter(None, (describe(config) for describe in parts)):
        log.say_once(part)
    if reason := verdict.why_not_recorded(config):
        say_not_recorded("a decode step", reason)


def _report_drafter(config: VllmConfig, found: verdict.Verdict) -> None:
    if found.reasons:
        log.say_once(f"the MTP drafter stays vLLM's own: {'; '.join(found.reasons)}")
        return
    cause = why_attention_stays_stock(config)
    but = f", with vLLM's attention: {cause}" if cause else ""
    log.say_once(f"the MTP drafter runs on our layers{but}")


def _require_rotations(model: Any, positions: int) -> None:
    for table in (getattr(module, "cos_sin_cache", None) for module in model.layers.modules()):
        if table is not None and len(table) < positions:
            raise ConfigError(
                f"--max-model-len is {positions}, but rope_parameters reach {len(table)} positions",
                "Lower the first, or raise the second's factor",
            )


class _WithOurLayers:
    """Runs stock's constructor, with our parts in it if they serve this engine."""

    modules: Callable[[], Iterator[torch.nn.Module]]
    _quantized: CorexQuantConfig | None = None
    when_loading: Callable[[], None] | None = None  # for whoever keeps a copy of a weight

    def __init__(self, *, vllm_config: VllmConfig, prefix: str | None = None) -> None:
        arguments = {"vllm_config": vllm_config} | ({} if prefix is None else {"prefix": prefix})
        is_drafter = isinstance(self, stock.Qwen3_5MTP)
        found = verdict.judge(vllm_config, is_drafter)
        (_report_drafter if is_drafter else _report_target)(vllm_config, found)
        if not found.reasons and not is_drafter:
            patches.REPLAY_SSM.install(False, on=vllm_config.cache_config)
        with ExitStack() if found.reasons else _our_parts(vllm_config, found.quantized):
            super().__init__(**arguments)
        self._checked_load = CheckedLoad(vllm_config, is_drafter)
        for module in self.modules():
            if isinstance(module, stock.Qwen3_5Model):
                _require_rotations(module, vllm_config.model_config.max_model_len)
        if found.reasons:
            return
        if found.quantized:
            self._quantized = found.quantized
            found.quantized.log_exceptions()
        layers = [module for module in self.modules() if isinstance(module, CorexDecoderLayer)]
        for layer, following in pairwise(layers):
            layer.upcoming_weight = following.first_weight
        for module in self.modules():
            if isinstance(module, stock.Qwen3_5Model):
                hand_over_norms(module)
        if is_drafter:  # A draft goes through one layer, and then the last norm.
            model: Any = self
            for layer in layers:
                layer.next_norm = lambda: model.model.norm
        if vllm_config.device_config.device.type == "cuda" and not is_drafter:
            # The runner takes its state's class from any model that has this attribute.
            from model_patches.engine.qwen3_5.model_state import CorexModelState

            self.get_model_state_cls = lambda: CorexModelState

    def load_weights(self, weights: Tensors) -> set[str]:
        model: Any = self
        if self.when_loading:
            self.when_loading()
        weights = self._checked_load(model, weights)
        if self._quantized:
            weights = self._quantized.as_held(model, weights, self._checked_load.is_starting)
        return super().load_weights(weights)  # type: ignore[misc]

    def process_weights_after_loading(self) -> None:
        """vLLM's hook at the end of every load, also of dummy weights."""
        self._checked_load.is_starting = False


def _keeps_rings(config: VllmConfig) -> bool:
    return not why_states_stay_plain(config) and not verdict.judge(config).reasons


class _WithGdnPages(_WithOurLayers):
    """vLLM asks the model for the size of a GDN layer's page, and for how to copy one."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str | None = None) -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._page_copies = _keeps_rings(vllm_config) and gdn_rings.page_copies(vllm_config)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        plain = super().get_mamba_state_shape_from_config(vllm_config)  # type: ignore[misc]
        return gdn_rings.page_shapes(vllm_config, *plain) if _keeps_rings(vllm_config) else plain

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        plain = super().get_mamba_state_dtype_from_config(vllm_config)  # type: ignore[misc]
        return gdn_rings.page_dtypes(*plain) if _keeps_rings(vllm_config) else plain

    def get_mamba_state_copy_funcs(self, mamba_types: set[Any]) -> Any:
        if self._page_copies:
            return dict.fromkeys(mamba_types, self._page_copies)
        return super().get_mamba_state_copy_funcs(mamba_types)  # type: ignore[misc]


class Qwen3_5MoeForCausalLM(_WithGdnPages, stock.Qwen3_5MoeForCausalLM):
    pass


class Qwen3_5MoeForConditionalGeneration(_WithGdnPages, stock.Qwen3_5MoeForConditionalGeneration):
    pass


class Qwen3_5MoeMTP(_WithOurLayers, stock.Qwen3_5MoeMTP):
    pass


class Qwen3_5ForCausalLM(_WithGdnPages, stock.Qwen3_5ForCausalLM):
    pass


class Qwen3_5ForConditionalGeneration(_WithGdnPages, stock.Qwen3_5ForConditionalGeneration):
    pass


class Qwen3_5MTP(_WithOurLayers, stock.Qwen3_5MTP):
    pass
