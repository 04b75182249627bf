"""vLLM's attention layer on our backend."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from model_patches.qwen3_5.attention_backend import CorexAttentionBackend
from model_patches.rules.engine import why_attention_stays_stock

__all__ = ["CorexAttention", "why_attention_stays_stock"]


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
