"""vLLM's attention layer on our backend."""

from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from model_patches import blocks
from model_patches.blocks import attention
from model_patches.blocks.projection import project
from model_patches.engine.qwen3_5.attention_backend import CorexAttentionBackend


class CorexAttention(Attention):
    """Skips vLLM's two custom ops, and the copy into their output."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Without a GPU the platform names our backend itself.
        backend = CorexAttentionBackend if current_platform.is_cuda() else None
        super().__init__(*args, attn_backend=backend, **kwargs)

    def mix(
        self,
        x: Tensor,
        w: blocks.AttentionWeights,
        positions: Tensor,
        norm: blocks.InputNorm | None,
    ) -> tuple[Tensor, Tensor]:
        """As `attention_block`."""
        if decode := self.as_decode(len(x)):
            return blocks.attention_block(x, w, positions, decode, norm, static_weights=True)
        inputs, residual = attention.project_inputs(x, w, norm, static_weights=True)
        gated = x.new_empty(inputs.gate.shape)
        self._attend_any_batch(gated, *inputs, positions, w)
        (out,), _ = project(gated.flatten(1), [w.out], static_weights=True)
        return out, residual

    def as_decode(self, tokens: int) -> blocks.PagedDecode | None:
        """Stands in for this layer, if the batch only decodes or verifies drafts."""
        # A piecewise graph is replayed for batches of any kind, so it must not look at this one.
        if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            return None
        batch = self._batch()
        slots = self._slots() if batch and batch.only_decodes(tokens) else None
        if slots is None or len(slots) != tokens:
            return None
        return self._paged(batch, slots, has_prompts=False)

    def _batch(self) -> Any:
        """None while vLLM measures memory, before there is a cache."""
        by_layer = get_forward_context().attn_metadata
        return by_layer[self.layer_name] if by_layer else None

    def _slots(self) -> Tensor | None:
        return get_forward_context().slot_mapping.get(self.layer_name)

    def _paged(self, batch: Any, slots: Tensor, has_prompts: bool) -> blocks.PagedDecode:
        (keys, values), scales = self.impl.caches(self.kv_cache), self.impl.scales(self)
        sequences = batch.block_table, batch.seq_lens, self.impl.scale, batch.query_start_loc
        return blocks.PagedDecode(
            keys, values, slots, *sequences, batch.decode_queries, scales, has_prompts
        )

    @eager_break_during_capture
    def _attend_any_batch(
        self,
        out: Tensor,
        query: Tensor,
        gate: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        w: blocks.AttentionWeights,
    ) -> None:
        """Takes its tensors one by one, since a graph holds only those weakly."""
        if (batch := self._batch()) is None:
            out.zero_()
            return
        slots = self._slots()
        paged = self._paged(batch, batch.slot_mapping[:0] if slots is None else slots, True)
        inputs = attention.AttentionInputs(query, gate, key, value)
        attention.prefill_into(out, inputs, w, positions, paged)
