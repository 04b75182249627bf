"""Puts a ring of updates beside each GDN state in vLLM's cache. See docs/gdn-rings.md.

A page holds three of vLLM's states: the convolution's, the recurrent one with its ring, and the
ring's counts. vLLM moves the counts as it moves the convolution's inputs, shifted by the accepted
drafts, and the rest whole. So wherever a page's history is right, its ring is too.
"""

from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba import mamba_utils

from model_patches.blocks import GdnRing
from model_patches.engine import patches

Shape = tuple[int, ...]
# A step reads half a ring on average, and a full one costs a state's write. Drafts fill it sooner.
_ENTRIES, _ENTRIES_WITH_DRAFTS = 8, 16
MOST_DRAFTS = _ENTRIES_WITH_DRAFTS - 1
_STATES = 3


def _parts(config: VllmConfig, state: Shape) -> list[tuple[Shape, torch.dtype]]:
    """The state, writes, keys and decays."""
    heads, value_size, key_size = state
    entries = _ENTRIES_WITH_DRAFTS if config.num_speculative_tokens else _ENTRIES
    return [
        (state, torch.float32),
        ((heads, entries, value_size), torch.float32),
        ((heads, entries, key_size), config.model_config.dtype),
        ((heads, entries), torch.float32),
    ]


def _words(parts: list[tuple[Shape, torch.dtype]]) -> list[int]:
    return [prod(shape) * dtype.itemsize // 4 for shape, dtype in parts]


def page_shapes(config: VllmConfig, conv: Shape, state: Shape) -> tuple[Shape, ...]:
    counts = state[0], 1 + config.num_speculative_tokens
    in_layout = counts if mamba_utils.is_conv_state_dim_first() else counts[::-1]
    return conv, (sum(_words(_parts(config, state))),), in_layout


def page_dtypes(conv: torch.dtype, state: torch.dtype) -> tuple[torch.dtype, ...]:
    return conv, state, torch.int32


def page_copies(config: VllmConfig) -> tuple[Any, ...]:
    conv = mamba_utils.get_conv_copy_spec
    if config.num_speculative_tokens:
        return conv, mamba_utils.get_positional_copy_spec, conv
    return conv, *[mamba_utils.get_temporal_copy_spec] * 2


def has_rings(spec: Any) -> bool:
    return len(spec.shapes) == _STATES


def state_and_ring(layer: Any) -> tuple[Tensor, GdnRing | None]:
    pools = layer.kv_cache
    if len(pools) < _STATES:
        return pools[1], None
    return pools[_STATES], GdnRing(*pools[_STATES + 1 :])


def add_rings(layer: Any, config: VllmConfig) -> None:
    conv, state = layer.get_state_shape()
    shapes, dtypes = page_shapes(config, conv, state), page_dtypes(*layer.get_state_dtype())
    parts = _parts(config, state)
    describe, bind = layer.get_kv_cache_config, layer.bind_kv_cache

    def with_no_slots_for_drafts(vllm_config: VllmConfig) -> Any:
        cache = describe(vllm_config)
        manager = cache.manager_config.replace_params(num_speculative_blocks=0)
        return replace(cache, manager_config=manager)

    def bind_with_views(pages: Tensor) -> None:
        """The views follow vLLM's states, so that they go when vLLM drops the cache."""
        bind(pages)
        _, whole, counts = layer.kv_cache
        pieces = zip(whole.split(_words(parts), dim=1), parts, strict=True)
        views = [piece.view(dtype).unflatten(1, shape) for piece, (shape, dtype) in pieces]
        counts = counts if mamba_utils.is_conv_state_dim_first() else counts.transpose(1, 2)
        layer.kv_cache = (*layer.kv_cache, *views, counts)

    patches.GDN_SHAPES.install(lambda: shapes, on=layer)
    patches.GDN_DTYPES.install(lambda: dtypes, on=layer)
    patches.GDN_DRAFT_SLOTS.install(with_no_slots_for_drafts, on=layer)
    patches.GDN_VIEWS.install(bind_with_views, on=layer)
