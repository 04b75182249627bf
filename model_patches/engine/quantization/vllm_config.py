"""What vLLM's layers ask for their parameters, in place of the checkpoint format's own config."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    resolve_quant_method,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.model_loader.reload.direct import direct_reload_active

from model_patches.engine.quantization.methods import CorexExpertsMethod, CorexLinearMethod
from model_patches.engine.quantization.planning import plan_of, runs_vision_tower
from model_patches.log import logger
from model_patches.quantization import names
from model_patches.quantization.formats import Unread
from model_patches.quantization.plan import Plan, describe, on_vllms_kernels
from model_patches.quantization.stream import CheckpointStream, Held, Tensors

_PLAIN_METHODS = UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod


class _NamedConfig(QuantizationConfig):
    """vLLM makes a config from a file only for a method in its registry, which this is not."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def get_name(self) -> str:
        return self._name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        raise TypeError(f"{cls.__name__} is made by corex-ops, and not from a checkpoint's config")


class RefusedConfig(_NamedConfig):
    """Puts off vLLM's refusal of a checkpoint until one of its own layers needs the weights."""

    def __init__(self, name: str, refusal: str) -> None:
        super().__init__(name)
        self._refusal = refusal

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        raise ValueError(f"{prefix} needs vLLM's own kernels, and vLLM says: {self._refusal}")


class CorexQuantConfig(_NamedConfig):
    get_cache_scale_mapper = staticmethod(Fp8Config.get_cache_scale_mapper)

    def __init__(self, config: VllmConfig, is_drafter: bool) -> None:
        self._stock = config.quant_config
        super().__init__(self._stock.get_name())
        self.plan: Plan = plan_of(config, is_drafter)
        self.kv_cache_scheme = getattr(self._stock, "kv_cache_scheme", None)
        self._on_gpu = config.device_config.device.type == "cuda"
        self._stock_takes_it = not isinstance(self._stock, RefusedConfig)
        self._moe_backend = config.kernel_config.moe_backend
        self._runs_tower = runs_vision_tower(config.model_config)
        # Of what this model has built on this rank:
        self._layers = {names.EMBEDDINGS}  # which never ask for a method
        self._ours: dict[str, CorexExpertsMethod | CorexLinearMethod] = {}
        self._left: dict[str, str] = {}
        device, dtype = config.device_config.device, config.model_config.dtype
        self._stream = CheckpointStream(self.plan, self._held, device, dtype, self._layers)

    def _held(self, owner: str) -> Held | None:
        return self._ours[owner].held if owner in self._ours else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if key := names.key_of(prefix):
            self._layers.add(names.layer_of(key))
        if key and isinstance(layer, RoutedExperts | LinearBase | ParallelLMHead):
            plain = UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
            return self._for_weights(layer, prefix, key) or plain
        if isinstance(layer, LinearBase):
            return self._for_vision_tower(layer, prefix)
        is_unread = isinstance(self.plan.format, Unread)
        if not isinstance(layer, Attention):
            return self._stock_method(layer, prefix) if is_unread else None
        method = self._stock_method(layer, prefix) if self._stock_takes_it else None
        # vLLM's GPTQ and AWQ configs give none, and would drop the checkpoint's scales.
        needs_one = self.plan.has_cache_scales and layer.kv_cache_dtype != "fp8_e5m2"
        return method or (BaseKVCacheMethod(self) if needs_one else None)

    def _stock_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return resolve_quant_method(self._stock, layer, prefix)

    def _for_weights(self, layer: Any, prefix: str, key: str) -> Any:
        """None for plain ones."""
        is_experts = isinstance(layer, RoutedExperts)
        if scheme := self.plan.held(key):
            ours = CorexExpertsMethod(scheme, layer.moe_config) if is_experts else None
            return self._ours.setdefault(key, ours or CorexLinearMethod(scheme))
        if not (reason := self.plan.why_left(key)):
            return None
        # Plain experts get the backend that keeps their layout, and these the user's.
        ours_was = layer.moe_config.moe_backend if is_experts else None
        if is_experts:
            layer.moe_config.moe_backend = self._moe_backend
        method = self._stock_method(layer, prefix)
        if method is not None and not isinstance(method, _PLAIN_METHODS):
            self._left[key] = reason
            layer.quant_config = self._stock  # Its loaders and kernels may ask it for more.
            return method
        if is_experts:
            layer.moe_config.moe_backend = ours_was
        return None

    def _for_vision_tower(self, layer: LinearBase, prefix: str) -> Any:
        if not self._runs_tower:  # vLLM builds it all the same, and loads nothing into it.
            return UnquantizedLinearMethod()
        is_quantized = self.plan.is_quantized.get(prefix.removeprefix("model."))
        if isinstance(self.plan.format, Unread):
            is_quantized = None  # We do not know its tensors' names.
        elif not self.plan.format.is_in_files:
            is_quantized = False
        if is_quantized and not self._on_gpu:
            raise ValueError(
                f"{prefix} is quantized, and vLLM has no kernel for the vision tower without a "
                "GPU; serve this checkpoint with --language-model-only"
            )
        if is_quantized or (is_quantized is None and self._on_gpu and self._stock_takes_it):
            return self._stock_method(layer, prefix)
        return UnquantizedLinearMethod()

    def log_exceptions(self) -> None:
        """Once the model is built."""
        for sentence in on_vllms_kernels(self._left):
            logger.info("corex-ops: %s", sentence)
        if widened := [key for key in self.plan.widened() if names.layer_of(key) in self._layers]:
            logger.info(
                "corex-ops: %s are dequantized at load: they are gates or embeddings, stack "
                "unlike parts, or cut a block of scales",
                describe(widened),
            )

    def as_held(
        self, model: torch.nn.Module, tensors: Tensors, is_whole: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's tensors, under the names and in the layout of `model`'s parameters."""
        # vLLM's reloads first put the parameters back as they were before the repacking.
        if not direct_reload_active(model) and any(
            getattr(parameter, "is_repacked", False) for parameter in model.parameters()
        ):
            raise RuntimeError(
                "load_weights cannot write into 4-bit weights once they are repacked; "
                "use reload_weights"
            )
        try:
            yield from self._stream(tensors)
        except BaseException:
            self._stream.waiting.clear()  # or the next load would pair them with its own
            raise
        if is_whole:
            self._stream.require_nothing_waits()
        elif waiting := list(self._stream.waiting):
            logger.warning(
                "corex-ops: %s changes only once the rest of its tensors have been sent",
                waiting[0],
            )
