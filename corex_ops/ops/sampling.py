"""Sampling, and the verification of drafts."""

from typing import Any

import torch
from torch import Tensor

from corex_ops import reference
from corex_ops.ops import op_like


def _tokens(
    logits: Tensor,
    _settings: Tensor,
    slots: Tensor,
    _positions: Tensor,
    _indices: Tensor | None = None,
    max_drafts: int = 0,
    *_: object,
) -> tuple[Tensor, ...]:
    requests = slots.shape[0]
    return (
        logits.new_empty((requests, max_drafts + 1), dtype=torch.int64),
        logits.new_empty(requests, dtype=torch.int32),
        logits.new_empty(requests, dtype=torch.int32),
        logits.new_empty(logits.shape[0], dtype=torch.int64),
    )


def _offers(logits: Tensor, _first: int, _vocabulary: int, count: int, *_: object) -> Tensor:
    return logits.new_empty((logits.shape[0], count, 2), dtype=torch.float32)


def _tokens_of_offers(offers: Tensor, _vocabulary: int, *batch: Any) -> tuple[Tensor, ...]:
    return _tokens(offers.transpose(0, 1), *batch)


sample = op_like(reference.sample, _tokens)
offer_tokens = op_like(reference.offer_tokens, _offers)
sample_offers = op_like(reference.sample_offers, _tokens_of_offers)
