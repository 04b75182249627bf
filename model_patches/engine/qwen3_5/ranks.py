"""Every collective of our layers, the draft head and the sampler. All of them are vLLM's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import ParallelConfig
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as fusion

from model_patches import paths


class AfterNorm(NamedTuple):
    """The residual stream, when the output beside it has been added to it and then normalised."""

    stream: Tensor


def summed(part: Tensor) -> Tensor:
    """Over the tensor-parallel ranks."""
    return distributed.tensor_model_parallel_all_reduce(part)


def summed_and_normed(part: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """In one launch, if `Ranks.fuses`. The new residual stream takes the memory of `part`."""
    paths.count("all-reduce", "with the next norm")
    return fusion.fused_allreduce_gemma_rms_norm(part, residual, norm)


class Ranks:
    def __init__(self, parallel: ParallelConfig) -> None:
        self.count = parallel.tensor_parallel_size
        is_only_group = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        self._may_fuse = self.count > 1 and is_only_group

    def fuses(self, part: Tensor, norm: Any) -> bool:
        """As stock decides. Otherwise the next block takes the norm, often with no launch."""
        if not self._may_fuse or norm is None:
            return False
        return fusion._can_use_flashinfer(part, self.count)[0]

    def before_norm(
        self, part: Tensor, residual: Tensor, norm: Any
    ) -> tuple[Tensor, Tensor | AfterNorm]:
        """Sums the ranks' parts of a block's output. `norm` is the module after it, or None."""
        if not self.fuses(part, norm):
            return summed(part), residual
        normed, stream = summed_and_normed(part, residual, norm)
        return normed, AfterNorm(stream)


def everyones_tokens(own: Tensor, counts: list[int]) -> Tensor:
    """Of the data-parallel ranks."""
    return distributed.get_dp_group().all_gatherv(own, 0, counts)


def own_sums(parts: Tensor, counts: list[int]) -> Tensor:
    """The way back: each data-parallel rank gets the sums for its own tokens."""
    return distributed.get_dp_group().reduce_scatterv(parts, 0, counts)


def own_tokens(head: Any, vocabulary: int) -> range:
    """This rank's part of the vocabulary."""
    shard = head.shard_indices
    return range(shard.org_vocab_start_index, min(shard.org_vocab_end_index, vocabulary))


def everyones_offers(own: Tensor) -> Tensor:
    """Stacked by tensor-parallel rank. That is how they arrive, so nothing is copied."""
    return distributed.tensor_model_parallel_all_gather(own[None], 0)


def best_of_all(ids: Tensor, scores: Tensor) -> Tensor:
    """Each rank offers one id a token, from its part of the vocabulary. Float32 holds any id."""
    offers = torch.stack([scores, ids.float()], dim=1)
    scores, ids = distributed.tensor_model_parallel_all_gather(offers).unfold(1, 2, 2).unbind(2)
    return ids.gather(1, scores.argmax(1, keepdim=True))[:, 0].long()


def first_reason(own: str | None) -> str | None:
    """Any tensor-parallel rank's, so that ranks on unlike cards make the same collectives."""
    group = distributed.get_tp_group()
    reasons = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(reasons, own, group.cpu_group)
    return next(filter(None, reasons), None)
