"""Sampling, and the verification of drafts."""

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


sample = op_like(reference.sample, _tokens)
