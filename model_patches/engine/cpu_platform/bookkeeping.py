"""The ops with which vLLM's CPU runner lays out a batch and records its results.

The runner keeps a row of state for each live request. `requests[i]` is the row of the batch's
i-th sequence, whose tokens are `offsets[i]:offsets[i + 1]` of the packed batch. The runner passes
arguments by position, and its buffers may be longer than the batch.

Those of every step go through numpy. After a model's weights have emptied the caches, a small torch
operation takes several times as long.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(requests: Tensor, offsets: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each sequence's state row, first token and end."""
    bounds = offsets.tolist()
    for index, request in enumerate(requests.tolist()):
        yield request, bounds[index], bounds[index + 1]


def gather_block_table(
    table: Tensor, out: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    """Copy the batch's block ids in batch order. Everything else names the null block."""
    rows, source, counts = out.numpy(), table.numpy(), num_blocks.numpy()
    rows[:padded_rows] = 0
    for index, request in enumerate(requests.tolist()):
        rows[index, : counts[request]] = source[request, : counts[request]]


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    offsets: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """Find each token's place in the paged cache. A group without pages is not `enabled`."""
    places, blocks = slots.numpy(), table.numpy()
    places[:] = padding
    for request, start, end in _spans(requests, offsets) if enabled else ():
        block, within = np.divmod(positions.numpy()[start:end], block_size)
        places[start:end] = blocks[request, block].astype(np.int64) * block_size + within


def prepare_prefill_inputs(
    input_ids: Tensor,
    lookahead: Tensor,
    requests: Tensor,
    offsets: Tensor,
    token_ids: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """Copy each prompt's next piece, and into `lookahead` the prompt tokens that follow it."""
    for request, start, end in _spans(requests, offsets):
        first, prefill_len = int(computed[request]), int(prefill_lens[request])
        if first < prefill_len:
            last = first + end - start
            input_ids[start:end] = token_ids[request, first:last]
            following = token_ids[request, last:prefill_len][: len(lookahead)]
            lookahead[:, request] = 0
            lookahead[: len(following), request] = following


def prepare_pos_seq_lens(
    requests: Tensor, offsets: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    places, lengths, counts = positions.numpy(), seq_lens.numpy(), computed.numpy()
    lengths[:] = 0
    for index, (request, start, end) in enumerate(_spans(requests, offsets)):
        lengths[index] = counts[request] + end - start
        places[start:end] = np.arange(counts[request], lengths[index])


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    deltas: Tensor,
    requests: Tensor,
    offsets: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """Look up a prompt's positions on each axis; later tokens count on from a per-request shift."""
    bounds = offsets[: len(requests) + 1].long()
    sequence = torch.repeat_interleave(bounds.diff())  # of each packed token
    rows = requests.long()[sequence]
    index = computed[rows] + torch.arange(len(rows)) - bounds[sequence]
    axes = len(positions)
    stored = prefill_positions[rows * axes + torch.arange(axes)[:, None], index]
    positions[:, : len(rows)] = torch.where(
        index < prefill_lens[rows], stored, index + deltas[rows]
    )


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    offsets: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    drafts: Tensor,
    logit_offsets: Tensor,
    num_logits: int,
    sampled_per_step: int,
) -> Tensor:
    """Feed decoding sequences their last sample, and return the tokens that need logits."""
    count = len(requests)
    if drafts.numel() or sampled_per_step != 1 or num_logits != count:
        raise NotImplementedError("corex-ops' CPU platform samples one token a sequence and step")
    rows, last = requests.numpy(), offsets.numpy()[1 : count + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[:count] > prefill_lens.numpy()[rows]
    input_ids.numpy()[last[decoding]] = last_sampled.numpy()[rows[decoding], 0]
    return torch.from_numpy(last)


def post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    output_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    offsets: Tensor | None,
    token_ids: Tensor,
    total_lens: Tensor,
) -> None:
    """Append the step's samples and advance each request. A negative row has since finished."""
    lengths, bounds = total_lens.numpy(), None if offsets is None else offsets.tolist()
    each = requests.tolist(), sampled.tolist(), num_sampled.tolist(), num_rejected.tolist()
    for index, (request, tokens, count, rejected) in enumerate(zip(*each, strict=False)):
        if request < 0:
            continue
        for token in tokens[:count]:
            token_ids.numpy()[request, lengths[request]] = last_sampled.numpy()[request] = token
            lengths[request] += 1
            if output_counts is not None:
                output_counts.numpy()[request, token] += 1
        scheduled = 0 if bounds is None else bounds[index + 1] - bounds[index]
        computed.numpy()[request] += scheduled - rejected


def get_prompt_logprobs_token_ids(
    num_tokens: int, offsets: Tensor, requests: Tensor, computed: Tensor, token_ids: Tensor
) -> Tensor:
    """The token after each packed token, which is the one that its logits score."""
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for request, start, end in _spans(requests, offsets):
        # One short where a sequence fills its row. The runner drops that token's score.
        following = token_ids[request, int(computed[request]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets
