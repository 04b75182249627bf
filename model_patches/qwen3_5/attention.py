"""vLLM's attention layer on our backend, and the settings that keep it on vLLM's own."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.selector import get_attn_backend

from model_patches.kv_offload.selection import is_offloading_connector
from model_patches.qwen3_5.attention_backend import CorexAttentionBackend
from model_patches.qwen3_5.attention_rule import why_engine_attends


class CorexAttention(Attention):
    """Skips vLLM's two custom ops, and the copy into their output, wherever nothing needs them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Without a GPU the platform names our backend itself.
        backend = CorexAttentionBackend if current_platform.is_cuda() else None
        super().__init__(*args, attn_backend=backend, **kwargs)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context = get_forward_context()
        by_layer = context.attn_metadata
        # A piecewise graph breaks at vLLM's op, and needs the output at a fixed address.
        if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE or not by_layer:
            return super().forward(query, key, value)
        impl, cache, heads = self.impl, self.kv_cache, (self.num_kv_heads, self.head_size)
        if key.dim() == 2:
            key, value = key.unflatten(1, heads), value.unflatten(1, heads)
        if (slots := context.slot_mapping.get(self.layer_name)) is not None:
            impl.do_kv_cache_update(self, key, value, cache, slots)
        query = query.view(-1, self.num_heads, self.head_size)
        return impl.attend(query, cache, by_layer[self.layer_name]).flatten(1)


def why_attention_stays_stock(config: VllmConfig) -> str | None:
    """Why this engine's text layers keep vLLM's attention layer and backend, or None."""
    model, cache, chosen = config.model_config, config.cache_config, config.attention_config
    device, head_size = config.device_config.device, model.get_head_size()
    own_formats = ("auto", str(model.dtype).removeprefix("torch."))
    conditions = {
        "an attention backend was chosen": (
            chosen.backend or chosen.backend_per_kind or chosen.flash_attn_version
        ),
        f"the KV cache is {cache.cache_dtype}": cache.cache_dtype not in own_formats,
        # vLLM's attention layer turns "auto" into FP8 for such a checkpoint, as it is built.
        "the checkpoint asks for an FP8 KV cache": cache.cache_dtype == "auto"
        and getattr(config.quant_config, "kv_cache_scheme", None),
        "attention has a sliding window": cache.sliding_window or model.rswa_window,
        "attention is not causal": chosen.use_non_causal or model.is_mm_prefix_lm,
        # Our direct path skips a connector's hooks for each layer. The offloading one's are empty.
        "a KV connector is enabled": config.kv_transfer_config
        and not is_offloading_connector(config.kv_transfer_config),
    }
    if reasons := [reason for reason, holds in conditions.items() if holds]:
        return "; ".join(reasons)

    def engine_has_tuned_kernel() -> bool:
        backend = get_attn_backend(head_size, model.dtype, cache.cache_dtype)
        return backend.get_name() in ("FLASH_ATTN", "FLASHINFER")

    return why_engine_attends(device, model.dtype, head_size, engine_has_tuned_kernel)
