"""Spares a decode step the runner's work on GDN states, if the last step's still holds.

At small batch the host is slower than the GPU, and a third of its time goes on finding that no
state has moved. A state moves only at the end of a block, which the host can see coming.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from model_patches import flags, paths
from model_patches.engine.steady.addresses import hold_still


class _Built(NamedTuple):
    shape: tuple[Any, ...]
    metadata: dict[str, Any]
    rebuild: Callable[[Any], dict[str, Any]] | None  # that of vLLM's attention, for a later step


def _is_steady(group: Any) -> bool:
    return all(getattr(builder, "metadata_is_steady", False) for builder in group.metadata_builders)


class SteadyModelState(MambaHybridModelState):
    _shape: tuple[Any, ...] | None = None  # of this step, if it only decodes
    _built: _Built | None = None
    is_steady = False  # whether this step reuses that metadata

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        self._tables, self._built = block_tables, None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self._built = None

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self.rope_state:
            hold_still(self.rope_state.prefill_delta)

    @property
    def has_reusable_metadata(self) -> bool:
        return self._built is not None

    def _shape_of(self, batch: Any) -> tuple[Any, ...] | None:
        # A pipeline ends a step after later ones have begun.
        is_piped = self.vllm_config.parallel_config.pipeline_parallel_size > 1
        if batch.has_prefill or is_piped:
            return None
        # A request's table of blocks only ever grows.
        arrays = batch.idx_mapping_np, batch.num_scheduled_tokens, self._tables.num_blocks.np
        padded = batch.num_reqs_after_padding, batch.num_tokens_after_padding
        return *padded, *[array.tobytes() for array in arrays]

    def can_stay_steady(self, batch: Any) -> bool:
        """Whether every request is far from the end of a block."""
        if not flags._USE_COREX_STEADY_STEPS:
            return False
        # The host counts the drafts of steps in flight as accepted.
        drafts = self.vllm_config.num_speculative_tokens
        doubt = drafts * (self.vllm_config.max_concurrent_batches + 1)
        size = self.cache_config.mamba_block_size
        places = (batch.num_computed_tokens_np % size).tolist()
        return min(places) > doubt and max(places) + drafts + 1 < size

    def preprocess_state(self, input_batch: Any, *rest: Any) -> None:
        self._shape = self._shape_of(input_batch)
        repeats = self._built is not None and self._built.shape == self._shape
        self.is_steady = repeats and self.can_stay_steady(input_batch)
        if not self.is_steady:
            super().preprocess_state(input_batch, *rest)

    def prepare_attn(
        self,
        input_batch: Any,
        cudagraph_mode: Any,
        block_tables: Any,
        slot_mappings: Tensor,
        attn_groups: Any,
        *rest: Any,
        **options: Any,
    ) -> dict[str, Any]:
        # A dummy run comes straight here, and so has no shape.
        shape, self._shape = self._shape, None
        if shape and self.is_steady and self._built:
            self.pass_on_accepted(input_batch)
            return self.reuse_metadata(input_batch)
        build = super().prepare_attn

        def metadata_of(groups: Any, batch: Any) -> dict[str, Any]:
            tables = block_tables, slot_mappings
            return build(batch, cudagraph_mode, *tables, groups, *rest, **options)

        metadata, self._built = metadata_of(attn_groups, input_batch), None
        changing = [[group for group in groups if not _is_steady(group)] for groups in attn_groups]
        specs = [group.kv_cache_spec for groups in changing for group in groups]
        if shape and not any(isinstance(spec, MambaSpec) for spec in specs):
            self._built = _Built(shape, metadata, partial(metadata_of, changing) if specs else None)
        return metadata

    def reuse_metadata(self, batch: Any) -> dict[str, Any]:
        """For a steady step, once its lengths and positions are in place."""
        assert self._built
        paths.count("runner's state", "reused")
        if self._built.rebuild:
            self._built.metadata.update(self._built.rebuild(batch))
        return self._built.metadata

    def pass_on_accepted(self, batch: Any) -> None:
        if not self.vllm_config.num_speculative_tokens:
            return
        assert self._built
        each = [
            getattr(part, "num_accepted_tokens", None) for part in self._built.metadata.values()
        ]
        for accepted in {id(tensor): tensor for tensor in each if tensor is not None}.values():
            out = accepted[: batch.num_reqs]
            torch.index_select(self.num_accepted_tokens_gpu, 0, batch.idx_mapping, out=out)

    def postprocess_state(
        self, idx_mapping: Tensor, num_sampled: Any, num_computed_tokens: Tensor | None = None
    ) -> None:
        if not self.is_steady:
            super().postprocess_state(idx_mapping, num_sampled, num_computed_tokens)
        elif self.vllm_config.num_speculative_tokens:
            super().postprocess_state(idx_mapping, num_sampled)  # Only counts the accepted.
