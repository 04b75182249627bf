"""Tells the projections that our kernels may run from those that LoRA or vLLM's method needs."""

from typing import Any

from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from model_patches.blocks.projection import EngineLinear, Weight
from model_patches.engine.quantization.methods import CorexLinearMethod


def is_adapted(module: Any) -> bool:
    """vLLM wraps every module that an adapter may target, so the batch has the last word."""
    if not isinstance(module, BaseLayerWithLoRA):
        return False
    # These are the switches by which vLLM's own kernels skip a batch, and it captures graphs for
    # both of their settings.
    batch = module.punica_wrapper
    if mapping := getattr(batch, "token_mapping_meta", None):
        return not mapping.no_lora_flag_cpu.item()
    return not (batch.is_prefill and batch.no_lora)


def base_weight_of(linear: Any) -> Weight:
    layer = unwrapped(linear)
    method = layer.quant_method
    if type(method) is CorexLinearMethod:
        return method.weight_of(layer)
    if isinstance(method, UnquantizedLinearMethod):
        return layer.weight
    shape = (
        sum(layer.output_partition_sizes),
        getattr(layer, "input_size_per_partition", layer.input_size),
    )
    return EngineLinear(shape, lambda x: method.apply(layer, x.contiguous()))


def weight_of(linear: Any) -> Weight:
    """A wrapper's `apply` gives this rank's part of the product, as a plain weight does."""
    weight = base_weight_of(linear)
    return EngineLinear(weight.shape, linear.apply) if is_adapted(linear) else weight


def unwrapped(module: Any) -> Any:
    return module.base_layer if isinstance(module, BaseLayerWithLoRA) else module
