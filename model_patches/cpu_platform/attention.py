"""The attention backend of the CPU platform, over the paged attention block."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from model_patches.blocks.paged_attention import attend_paged, store_kv


@dataclass
class TorchAttentionMetadata:
    """The fields have the names and meanings of vLLM's FlashAttention metadata."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor


class TorchAttentionMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # The parent's is abstract.

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TorchAttentionMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError("corex-ops' CPU platform runs only causal attention")
        return TorchAttentionMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
        )


class TorchAttentionImpl(AttentionImpl):
    """`kv_cache` is (blocks, Hkv, block_size, 2 D), K then V, as on a GPU."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        unsupported = {
            "ALiBi": alibi_slopes is not None,
            "a sliding window": sliding_window is not None,
            "soft-capped logits": bool(logits_soft_cap),
            f"{attn_type} layers": attn_type != AttentionType.DECODER,
            f"a KV cache of type {kv_cache_dtype}": not (
                TorchAttentionBackend.supports_kv_cache_dtype(kv_cache_dtype)
            ),
            **{name: value is not None for name, value in extras.items()},
        }
        if found := [feature for feature, used in unsupported.items() if used]:
            raise NotImplementedError(
                f"Attention on corex-ops' CPU platform does not support {' or '.join(found)}"
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        count = len(slot_mapping)  # Any further rows are padding.
        store_kv(key[:count], value[:count], *self._halves(kv_cache), slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TorchAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Attention on corex-ops' CPU platform cannot quantize")
        if attn_metadata is None:  # A profiling pass, before there is a cache.
            return output.zero_()
        return output.copy_(
            attend_paged(
                query,
                *self._halves(kv_cache),
                attn_metadata.block_table,
                attn_metadata.seq_lens,
                self.scale,
                attn_metadata.query_start_loc,
            )
        )

    def _halves(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return kv_cache[..., : self.head_size], kv_cache[..., self.head_size :]


class TorchAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in its own enum of backends.

    @staticmethod
    def get_impl_cls() -> type[TorchAttentionImpl]:
        return TorchAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[TorchAttentionMetadataBuilder]:
        return TorchAttentionMetadataBuilder
