"""A drafter's most likely tokens, for a quarter of the LM head's bytes. See docs/drafts.md."""

import torch
from torch import Tensor

import corex_ops
from corex_ops import QuantizedWeight
from model_patches.blocks.projection import project

# The best token is lost only if one of its own group seems better. Similar tokens have
# neighbouring ids, so a group takes every 256th.
GROUPS = 256
SCALED_COLUMNS = 128
MOST_TOKENS = 128  # Beyond, the products cost more than the bytes.
_GROUPS_AT_ONCE = 8


def _quantized(rows: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """The element of the largest magnitude gets the code for -8, which has no counterpart."""
    runs = rows.unflatten(1, (-1, SCALED_COLUMNS))
    scales = (runs.gather(2, runs.abs().argmax(2, keepdim=True)) / -8).to(dtype)
    codes = (runs / scales).nan_to_num_().round_().add_(8).clamp_(0, 15)
    return corex_ops.pack_int4(codes.to(torch.uint8).flatten(1), scales[..., 0])


class DraftHead:
    """Reads `weight` (V, H) where it lies, and keeps a 4-bit copy whose groups are contiguous."""

    def __init__(self, weight: Tensor) -> None:
        count, hidden = weight.shape
        self._places = -(-count // (8 * GROUPS)) * 8
        rows = GROUPS * self._places
        values = weight.new_empty((rows, hidden // 2), dtype=torch.uint8)
        self._screen = QuantizedWeight(values, weight.new_empty((hidden // SCALED_COLUMNS, rows)))
        self.follow(weight)

    @torch.no_grad()
    def follow(self, weight: Tensor) -> None:
        """Makes the copy anew, in place. A stale one only gives worse drafts."""
        # What all rows have in common changes no ranking, and would waste the codes.
        mean = weight.mean(0, dtype=torch.float32)
        ids = torch.arange(len(self._screen.values), device=weight.device).view(-1, GROUPS).T
        ids, step = ids.flatten().clamp(max=len(weight) - 1), _GROUPS_AT_ONCE * self._places
        for first in range(0, len(ids), step):
            part = _quantized(weight[ids[first : first + step]] - mean, weight.dtype)
            self._screen.values[first : first + step] = part.values
            self._screen.scales[:, first : first + step] = part.scales

    def best_tokens(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The ids (T,) and their logits, for final hidden states x (T, H)."""
        (rough,), _ = project(x, [self._screen], static_weights=True, step="LM head")
        return corex_ops.best_rows(x, weight, rough.unflatten(1, (GROUPS, self._places)))
