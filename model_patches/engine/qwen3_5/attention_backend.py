"""Our attention backend for vLLM, on either device, over the paged attention block."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from corex_ops.reference.paged_attention import MOST_DECODE_QUERIES
from model_patches.blocks.paged_attention import UNSCALED, CacheScales, attend_paged, store_kv

# vLLM allocates these as bytes.
FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass
class CorexAttentionMetadata:
    """All fields but the last have the names and meanings of vLLM's FlashAttention metadata."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    decode_queries: int = 1  # the most that a token and its drafts come to

    def is_decode(self, tokens: int) -> bool:
        # A graph's padding is sequences without queries or keys, after all the others.
        return self.max_query_len == 1 and self.seq_lens.shape[0] == tokens

    def only_decodes(self, tokens: int) -> bool:
        """With or without drafts. A graph's `max_query_len` bounds each batch that replays it."""
        return self.is_decode(tokens) or 1 < self.max_query_len <= self.decode_queries


class CorexAttentionMetadataBuilder(AttentionMetadataBuilder):
    """Launches nothing: the kernels divide the work themselves, from the runner's own buffers."""

    # A graph of decodes ignores the offsets, so it must not be replayed for other batches.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    metadata_is_steady = True  # What a step changes lies in the runner's own buffers.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # The parent's is abstract.
        drafts = self.vllm_config.num_speculative_tokens
        self._decode_queries = min(1 + drafts, MOST_DECODE_QUERIES)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        """For adaptive verification. The kernels read each sequence's count on the GPU."""
        return vllm_config.scheduler_config.max_num_batched_tokens

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CorexAttentionMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError("corex-ops' attention backend runs only causal attention")
        return CorexAttentionMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            decode_queries=max(min(batch.max_query_len, self._decode_queries), 1),
        )

    def update_draft_decode_metadata(self, metadata: CorexAttentionMetadata) -> None:
        """Nothing is derived from the buffers that a drafter advances."""


class CorexAttentionImpl(AttentionImpl):
    """`kv_cache` is (blocks, Hkv, block_size, 2 D), K then V, as FlashAttention's is."""

    supports_quant_query_input = False  # Queries keep their 16 bits beside an FP8 cache.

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
                CorexAttentionBackend.supports_kv_cache_dtype(kv_cache_dtype)
            ),
            **{name: value is not None for name, value in extras.items()},
        }
        if found := [feature for feature, used in unsupported.items() if used]:
            raise NotImplementedError(
                f"corex-ops' attention backend does not support {' or '.join(found)}"
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

    def caches(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if fp8 := FP8_CACHES.get(self.kv_cache_dtype):
            kv_cache = kv_cache.view(fp8)
        keys, values = kv_cache.chunk(2, dim=-1)
        return keys, values

    def scales(self, layer: Any) -> CacheScales:
        """The layer's own buffers, so that a graph follows reloaded weights."""
        is_fp8 = self.kv_cache_dtype in FP8_CACHES
        return CacheScales(layer._k_scale, layer._v_scale) if is_fp8 else UNSCALED

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if (count := slot_mapping.shape[0]) < key.shape[0]:  # The further rows are padding.
            key, value = key[:count], value[:count]
        store_kv(key, value, *self.caches(kv_cache), slot_mapping, self.scales(layer))

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CorexAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("corex-ops' attention backend cannot quantize")
        if attn_metadata is None:  # A profiling pass, before there is a cache.
            return output.zero_()
        return output.copy_(self.attend(layer, query, kv_cache, attn_metadata))

    def attend(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        batch: CorexAttentionMetadata,
    ) -> torch.Tensor:
        keys, values = self.caches(kv_cache)
        sequences = batch.block_table, batch.seq_lens, self.scale, batch.query_start_loc
        return attend_paged(
            query,
            keys,
            values,
            *sequences,
            is_decode=batch.is_decode(len(query)),
            decode_queries=batch.decode_queries,
            scales=self.scales(layer),
        )


class CorexAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *FP8_CACHES]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # As FlashAttention's, so that vLLM sizes the cache alike.

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in its own enum of backends.

    @staticmethod
    def get_impl_cls() -> type[CorexAttentionImpl]:
        return CorexAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[CorexAttentionMetadataBuilder]:
        return CorexAttentionMetadataBuilder
