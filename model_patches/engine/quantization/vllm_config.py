"""What vLLM's layers ask for their parameters, in place of the checkpoint format's own config."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload.direct import direct_reload_active
from vllm.transformers_utils.config import get_safetensors_params_metadata

from model_patches.engine.quantization.admission import plan_of
from model_patches.engine.quantization.methods import CorexExpertsMethod, CorexLinearMethod
from model_patches.log import logger
from model_patches.quantization import names
from model_patches.quantization.plan import Plan
from model_patches.quantization.stream import CheckpointStream, Tensors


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
    """Raises `UnsupportedVariant` if our layers cannot run the checkpoint."""

    get_cache_scale_mapper = staticmethod(Fp8Config.get_cache_scale_mapper)

    def __init__(self, config: VllmConfig, is_drafter: bool) -> None:
        model, self._stock = config.model_config, config.quant_config
        super().__init__(self._stock.get_name())
        source = config.speculative_config.draft_model_config if is_drafter else model
        tensors = get_safetensors_params_metadata(source.model, revision=source.revision)
        self.plan: Plan = plan_of(model, config.parallel_config, tensors)
        self.kv_cache_scheme = getattr(self._stock, "kv_cache_scheme", None)
        self._on_gpu = config.device_config.device.type == "cuda"
        self._stock_takes_it = not isinstance(self._stock, RefusedConfig)
        self._layers: set[str] = set()  # those that this model has built on this rank
        self._stream = CheckpointStream(
            self.plan, self.plan.held, config.device_config.device, model.dtype, self._layers
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if key := names.key_of(prefix):
            self._layers.add(names.layer_of(key))
        if isinstance(layer, RoutedExperts):
            scheme = self.plan.held(key) if key else None
            return scheme and CorexExpertsMethod(scheme, layer.moe_config)
        if isinstance(layer, LinearBase) and key:
            scheme = self.plan.held(key)
            return CorexLinearMethod(scheme) if scheme else UnquantizedLinearMethod()
        if isinstance(layer, LinearBase):
            return self._for_vision_tower(layer, prefix)
        if not isinstance(layer, Attention):
            return None
        method = self._stock.get_quant_method(layer, prefix) if self._stock_takes_it else None
        # vLLM's GPTQ and AWQ configs give none, and would drop the checkpoint's scales.
        needs_one = self.plan.has_cache_scales and layer.kv_cache_dtype != "fp8_e5m2"
        return method or (BaseKVCacheMethod(self) if needs_one else None)

    def _for_vision_tower(self, layer: LinearBase, prefix: str) -> Any:
        is_quantized = self.plan.is_quantized.get(prefix.removeprefix("model."))
        if is_quantized and not self._on_gpu:
            raise ValueError(
                f"{prefix} is quantized, and vLLM has no kernel for the vision tower without a "
                "GPU; serve this checkpoint with --language-model-only"
            )
        if is_quantized or (is_quantized is None and self._on_gpu and self._stock_takes_it):
            return self._stock.get_quant_method(layer, prefix)
        return UnquantizedLinearMethod()

    def log_widened(self) -> None:
        widened = [key for key in self.plan.widened() if names.layer_of(key) in self._layers]
        if kinds := sorted({key.rpartition(".")[2] for key in widened}):
            logger.info(
                "corex-ops: %d modules (%s) are dequantized at load: they are gates, stack unlike "
                "parts, or cut a block of scales",
                len(widened),
                ", ".join(kinds),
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
                "corex-ops: %s is dequantized at load, and changes only once its values and its "
                "scales have all been sent",
                waiting[0],
            )
