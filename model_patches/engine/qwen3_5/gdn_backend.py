"""Spares a GDN layer that our kernels serve the work that only vLLM's kernels need."""

from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import (
    GDNAttentionBackend,
    GDNAttentionMetadata,
    GDNAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from corex_ops.planner import CHECKPOINT_ALIGNMENT
from model_patches.engine import patches
from model_patches.engine.qwen3_5.gdn_rings import has_rings


class _Prompts(NamedTuple):
    """What the cache groups' metadata of a step with prompts have in common."""

    offsets: Tensor  # the runner's, on the host, which are new in each step
    decodes: int  # the sequences at the front that have one token, and a state to start from
    starts: Tensor  # of the others
    has_state: Tensor


def _prompts_of(batch: CommonAttentionMetadata, keeps_decodes_apart: bool) -> _Prompts:
    offsets, starts = batch.query_start_loc_cpu, batch.query_start_loc
    lengths = np.diff(offsets.numpy())
    has_state = batch.seq_lens_cpu_upper_bound.numpy()[: len(lengths)] > lengths
    decodes = int(((lengths == 1) & has_state).cumprod().sum()) if keeps_decodes_apart else 0
    starts = starts[decodes:] - decodes if decodes else starts
    return _Prompts(offsets, decodes, starts, batch.compute_num_computed_tokens() > 0)


class CorexGdnMetadataBuilder(GDNAttentionMetadataBuilder):
    """Our kernels find their chunks on the GPU. Stock's builder lists them on the host."""

    _last: ClassVar[_Prompts | None] = None  # The GPU waits while a prompt's metadata is built.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # What a step changes lies in the runner's own buffers. But the sequences' offsets are a
        # copy, and adaptive verification moves them on the GPU, where the host cannot see it.
        drafts = self.vllm_config.speculative_config
        self.metadata_is_steady = not (drafts and drafts.enable_adaptive_verification)
        self.plan_flashinfer_checkpoints = False
        self._has_rings = has_rings(self.kv_cache_spec)
        if self._has_rings:
            self.num_speculative_blocks = 0
        if self.device.type == "cuda":
            # Stock lets the cache groups share one build, but denies that to any subclass.
            self.supports_update_block_table = True
            self.mamba_aligned_state_indices = None  # The runner fills it in wherever it exists.

    def _build_chunk_metadata(self, *_: Any) -> Any:
        return None, None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> GDNAttentionMetadata:
        batch, drafts = common_attn_metadata, num_decode_draft_tokens_cpu
        # Stock tells decodes from prompts of one token, and fills the graphs' buffers.
        verifies = self.use_spec_decode and drafts is not None and drafts.max() >= 0
        if verifies or batch.max_query_len <= 1 or batch.query_start_loc_cpu.diff().max() <= 1:
            return super().build(common_prefix_len, batch, num_accepted_tokens, drafts, fast_build)
        table = getattr(self, "mamba_aligned_state_indices", None)
        if table is None:
            table = mamba_get_block_table_tensor(
                batch.block_table_tensor,
                batch.seq_lens,
                self.kv_cache_spec,
                self.vllm_config.cache_config.enable_prefix_caching,
                self.num_speculative_blocks,
            )
        prompts = CorexGdnMetadataBuilder._last
        if not prompts or prompts.offsets is not batch.query_start_loc_cpu:
            # Without rings one op takes the whole batch, so its decodes count as prefills.
            prompts = CorexGdnMetadataBuilder._last = _prompts_of(batch, self._has_rings)
        decodes = prompts.decodes
        return GDNAttentionMetadata(
            num_prefills=batch.num_reqs - decodes,
            num_prefill_tokens=batch.num_actual_tokens - decodes,
            num_decodes=decodes,
            num_decode_tokens=decodes,
            num_spec_decodes=0,
            num_spec_decode_tokens=0,
            num_actual_tokens=batch.num_actual_tokens,
            checkpoint=self.checkpoint_builder.build(batch, list(range(batch.num_reqs))),
            has_initial_state=prompts.has_state,
            non_spec_query_start_loc=batch.query_start_loc,
            non_spec_state_indices_tensor=table[: batch.num_reqs, 0],
            prefill_query_start_loc=prompts.starts,
        )


class CorexGdnBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[GDNAttentionMetadataBuilder]:
        return CorexGdnMetadataBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def _our_backend() -> type[CorexGdnBackend]:
    return CorexGdnBackend


@cache
def _hide_our_layers_from_warmup() -> None:
    looks_stock = patches.GDN_WARMUP.current()

    def is_stock(module: object) -> bool:
        return looks_stock(module) and getattr(module, "get_attn_backend", None) is not _our_backend

    patches.GDN_WARMUP.install(is_stock)


def _any_cut() -> int:
    return 1


def use_our_backend(layer: Any, writes_checkpoints: bool) -> None:
    """Without checkpoints from inside a prompt, the scheduler cuts the prompt."""
    patches.GDN_BACKEND.install(_our_backend, on=layer)
    patches.GDN_CHECKPOINTS.install(CHECKPOINT_ALIGNMENT if writes_checkpoints else None, on=layer)
    patches.GDN_CHECKPOINT_GRID.install(False, on=layer)
    patches.GDN_PROMPT_CUTS.install(_any_cut, on=layer)
    _hide_our_layers_from_warmup()
