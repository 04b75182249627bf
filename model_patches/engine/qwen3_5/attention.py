"""vLLM's attention layer on our backend."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from model_patches.blocks import PagedDecode
from model_patches.engine.qwen3_5.attention_backend import CorexAttentionBackend


class CorexAttention(Attention):
    """Skips vLLM's two custom ops, and the copy into their output, wherever nothing needs them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Without a GPU the platform names our backend itself.
        backend = CorexAttentionBackend if current_platform.is_cuda() else None
        super().__init__(*args, attn_backend=backend, **kwargs)

    def _batch(self) -> Any:
        """This layer's metadata, or None where vLLM's ops must run."""
        context = get_forward_context()
        # A piecewise graph breaks at vLLM's op, and needs the output at a fixed address.
        if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE or not context.attn_metadata:
            return None
        return context.attn_metadata[self.layer_name]

    def _slots(self) -> Tensor | None:
        return get_forward_context().slot_mapping.get(self.layer_name)

    def as_decode(self, tokens: int) -> PagedDecode | None:
        """Stands in for this layer, if the batch only decodes or verifies drafts."""
        batch = self._batch()
        slots = self._slots() if batch and batch.only_decodes(tokens) else None
        if slots is None or len(slots) != tokens:
            return None
        (keys, values), scales = self.impl.caches(self.kv_cache), self.impl.scales(self)
        sequences = batch.block_table, batch.seq_lens, self.impl.scale, batch.query_start_loc
        return PagedDecode(keys, values, slots, *sequences, batch.decode_queries, scales)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (batch := self._batch()) is None:
            return super().forward(query, key, value)
        impl, cache, heads = self.impl, self.kv_cache, (self.num_kv_heads, self.head_size)
        if key.dim() == 2:
            key, value = key.unflatten(1, heads), value.unflatten(1, heads)
        if (slots := self._slots()) is not None:
            impl.do_kv_cache_update(self, key, value, cache, slots)
        query = query.view(-1, self.num_heads, self.head_size)
        return impl.attend(self, query, cache, batch).flatten(1)
