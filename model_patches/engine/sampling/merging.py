"""One batch's output, from two samplers that have each taken all of it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.output import SamplerOutput

_OF_REQUESTS = "sampled_token_ids", "num_sampled", "num_rejected"
_OF_ROWS = "logprob_token_ids", "logprobs", "selected_token_ranks"


def _chosen(names: tuple[str, ...], is_first: Tensor, first: Any, second: Any) -> dict[str, Tensor]:
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in names}
    return {
        name: one.where(is_first.view(-1, *[1] * (one.dim() - 1)), other.to(one.dtype))
        for name, (one, other) in pairs.items()
    }


def merged(
    first: SamplerOutput, second: SamplerOutput, is_first: np.ndarray, batch: Any
) -> SamplerOutput:
    """`is_first` has an entry for each request."""
    slots = batch.idx_mapping
    by_request = async_tensor_h2d(is_first, device=slots.device, dtype=torch.bool)
    fields: dict[str, Any] = _chosen(_OF_REQUESTS, by_request, first, second)
    if scores := first.logprobs_tensors:
        by_row = ((batch.expanded_idx_mapping[:, None] == slots) & by_request).any(1)
        rows = _chosen(_OF_ROWS, by_row, scores, second.logprobs_tensors)
        fields["logprobs_tensors"] = scores._replace(**rows)
    return replace(first, **fields)
