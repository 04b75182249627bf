"""A whole GDN layer on sequences of any length."""

import torch
from torch import Tensor

from corex_ops.reference.gdn import gdn_conv, gdn_delta_rule
from corex_ops.reference.gdn_ring import gdn_settle
from corex_ops.reference.norm import gated_rms_norm
from corex_ops.reference.sequences import copy_slots, is_live, of_tokens, prefixes, rows_where


def gdn_prefill(
    out: Tensor,
    qkv: Tensor,
    gate: Tensor,
    b: Tensor,
    a: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    writes: Tensor | None = None,
    keys: Tensor | None = None,
    decays: Tensor | None = None,
    counts: Tensor | None = None,
) -> None:
    def advance(slots: Tensor, starts: Tensor | None, has_state: Tensor | None) -> Tensor:
        mixed = gdn_conv(qkv, conv_weight, conv_state, slots, starts, has_state, null_slot)
        gates = b, a, a_log, dt_bias
        return gdn_delta_rule(mixed, *gates, state, slots, starts, has_state, null_slot)

    if slots is None:
        slots = torch.arange(state.shape[0], device=state.device)
    if writes is not None and keys is not None and decays is not None and counts is not None:
        ring = writes, keys, decays, counts
        fed = slots if starts is None else torch.where(starts.diff() > 0, slots, -1)
        gdn_settle(state, *ring, fed, has_state, null_slot, checkpoint_slots)
    live = is_live(slots, null_slot)
    if starts is not None and checkpoint_offsets is not None and checkpoint_slots is not None:
        # A checkpoint is a copy of the states that goes through the sequence's first tokens only.
        wanted = live & is_live(checkpoint_slots, null_slot) & (checkpoint_offsets > 0)
        for pool in (conv_state, state):
            copy_slots(pool, slots, checkpoint_slots, wanted)
        advance(*prefixes(checkpoint_slots, starts, has_state, checkpoint_offsets, wanted))
    normed = gated_rms_norm(advance(slots, starts, has_state), gate, norm_weight, eps)
    out.copy_(rows_where(of_tokens(live, starts, qkv.shape[0]), normed, 0))
