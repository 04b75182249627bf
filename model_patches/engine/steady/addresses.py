"""Keeps what a recorded step reads at the addresses at which it was recorded."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from model_patches.engine.sampling.grammar import Grammar

# The runner allocates these for each step. The first two name the requests, and the others follow
# from the batch's shape.
_OF_REQUESTS = "idx_mapping", "expanded_idx_mapping"
_OF_SHAPE = "expanded_local_pos", "cu_num_logits", "logits_indices"


class FirstBatches:
    """Gives each batch the tensors of the first one of its shape."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, Any] = {}

    def move_in(self, shape: Hashable, batch: Any) -> None:
        first = self._firsts.setdefault(shape, batch)
        for name in _OF_REQUESTS:
            getattr(first, name).copy_(getattr(batch, name))
        for name in _OF_REQUESTS + _OF_SHAPE:
            setattr(batch, name, getattr(first, name))


def hold_still(values: Any) -> None:
    """After each update of one of vLLM's tensors in host memory, whose buffers rotate."""
    if not hasattr(values, "corex_copy"):
        values.corex_copy = torch.empty_like(values.gpu)
    values.gpu = values.corex_copy.copy_(values.gpu)


class Masks:
    """A grammar's mask for each row of a batch whose requests have equally many."""

    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        self._bits = torch.empty((rows, -(-vocabulary // 32)), dtype=torch.int32, device=device)
        self._rows = torch.arange(rows, dtype=torch.int32, device=device)

    def upload(self, grammar: Any, batch: Any) -> Grammar:
        names, each = grammar.structured_output_request_ids, batch.num_tokens // batch.num_reqs
        given = grammar.grammar_bitmask.reshape(len(names), -1, self._bits.shape[1])
        bits = np.full((batch.num_reqs, each, given.shape[2]), -1, np.int32)
        bits[[batch.req_ids.index(name) for name in names]] = given[:, :each]
        async_tensor_h2d(bits.reshape(batch.num_tokens, -1), out=self._bits[: batch.num_tokens])
        return Grammar(self._bits, self._rows)
