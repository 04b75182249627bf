"""Sampling from one rank's part of the logits."""

from typing import Any, NamedTuple

from torch import Tensor

import corex_ops
from corex_ops.sampling import MOST_OFFERS, split_arguments
from model_patches import paths
from model_patches.engine.qwen3_5 import ranks

_MOST_TOP_K = 64  # Every row sends so many pairs, whatever its top-k.


class Part(NamedTuple):
    tokens: range
    vocabulary: int
    ranks: int

    @property
    def most_top_k(self) -> int:
        return min(_MOST_TOP_K, MOST_OFFERS // self.ranks)

    def sample(self, logits: Tensor, **arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Every rank gets what `corex_ops.sample` would give it for the whole logits."""
        paths.count("sampling", "corex.sample_offers")
        of_offer, of_draw = split_arguments(arguments)
        sizes = self.tokens.start, self.vocabulary, self.most_top_k
        offers = ranks.everyones_offers(corex_ops.offer_tokens(logits, *sizes, **of_offer))
        return corex_ops.sample_offers(offers, self.vocabulary, **of_draw)
