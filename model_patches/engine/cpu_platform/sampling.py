"""The sampling ops of vLLM's CPU runner.

`requests[i]` is the state row of the request that owns row i of the logits, and `positions[i]`
is the position of the token that produced them. The other tensors are indexed by state row.
"""

import math

import numpy as np
import torch
from torch import Tensor


def gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw a token from each row's softmax, or take the best at temperature 0.

    The noise depends only on the request's seed and position, never on the rest of the batch.
    It is always fp64, whatever `use_fp64` says.
    """
    sampled = logits.argmax(dim=-1)
    for row, request in enumerate(requests.tolist()):
        temperature = float(temperatures[request]) if request >= 0 else 0.0
        if temperature == 0.0:
            continue
        # torch's CPU generator would keep only 32 bits of all this.
        stream = np.random.SeedSequence(
            int(seeds[request]) % 2**64, spawn_key=(int(positions[row]), int(is_drafting))
        )
        noise = torch.from_numpy(np.random.default_rng(stream).gumbel(size=logits.shape[1]))
        scores = logits[row].double() / (temperature if apply_temperature else 1.0)
        sampled[row] = (scores + noise).argmax()
    return sampled


def keep_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    """k and p have an entry for each row of the logits."""
    # vLLM registers our ops while it is still being imported.
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True))


def keep_top_k(logits: Tensor, k: Tensor) -> None:
    keep_top_k_top_p(logits, k, None)


def keep_top_p(logits: Tensor, p: Tensor) -> None:
    keep_top_k_top_p(logits, None, p)


def apply_logit_bias(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_stop_early: Tensor,
    stop_ids: Tensor,
    any_may_stop_early: bool,
) -> None:
    """Apply `allowed_token_ids`, then `logit_bias`, then `min_tokens`, in place.

    A request that `may_stop_early` keeps its stop tokens when its grammar allows no other.
    """
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if request < 0:
            continue
        if count := int(num_allowed[request]):
            forbidden = torch.ones_like(row, dtype=torch.bool)
            forbidden[allowed_ids[request, :count]] = False
            row.masked_fill_(forbidden, -math.inf)
        if count := int(num_biased[request]):
            row[biased_ids[request, :count]] += biases[request, :count]
        if (count := int(num_stops[request])) and position + 1 < min_lens[request]:
            stops = stop_ids[request, :count]
            before = row[stops]
            row[stops] = -math.inf
            if any_may_stop_early and may_stop_early[request] and row.isneginf().all():
                row[stops] = before
