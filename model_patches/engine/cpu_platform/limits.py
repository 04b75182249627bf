"""Refuses, before any weight is loaded, what cannot run without a GPU."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from model_patches import flags
from model_patches.dispatch.model import is_served
from model_patches.engine.quantization.planning import plan_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def refuse_unsupported(config: "VllmConfig") -> None:
    if causes := list(_unsupported(config)):
        raise ValueError(
            "No GPU was found, so vLLM is on corex-ops' CPU platform, which cannot run "
            + "; nor ".join(causes)
        )


def _why_not_our_kernels(config: "VllmConfig") -> str:
    from model_patches.engine.rules import reasons_to_stay_stock

    is_quantized = config.model_config.quantization is not None
    left = plan_of(config).left().values() if is_quantized else ()
    return "; ".join(dict.fromkeys([*left, *reasons_to_stay_stock(config)]))


def _unsupported(config: "VllmConfig") -> Iterator[str]:
    from model_patches.engine.qwen3_5.attention_backend import CorexAttentionBackend

    model, cache = config.model_config, config.cache_config
    if config.speculative_config is not None:
        yield "speculative decoding (vLLM's CPU runner samples one token a step)"
    is_ours = model is not None and flags._USE_COREX and is_served(model.architecture)
    if model is not None and model.quantization is not None:
        cause = _why_not_our_kernels(config) if is_ours else "only our Qwen3.5 layers have kernels"
        if cause:
            yield f"{model.quantization} quantization ({cause})"
    if config.lora_config is not None and model is not None and model.is_moe:
        targets = config.lora_config.target_modules
        if targets is None or "experts" in targets:
            yield "LoRA on experts (it needs Triton; leave them out with --lora-target-modules)"
    if flags._BATCH_INVARIANT and model is not None and not is_ours:
        yield "VLLM_BATCH_INVARIANT outside our Qwen3.5 layers (torch's products vary their order)"
    if cache.cache_dtype not in CorexAttentionBackend.supported_kv_cache_dtypes:
        yield f"a KV cache of type {cache.cache_dtype} (use auto or fp8)"
    if cache.use_replayssm and (not is_ours or _why_not_our_kernels(config)):
        yield "ReplaySSM outside our Qwen3.5 layers (its kernels need Triton)"
    if cache.kv_offloading_size is not None:
        yield "KV offloading (the cache is already in host memory)"
