"""Gated DeltaNet with a ring of updates beside each state."""

import torch
from torch import Tensor

from corex_ops.reference.gdn import (
    drafts_kept,
    gdn_conv,
    gdn_gates,
    gdn_qk_map,
    split_heads,
    through_drafts,
)
from corex_ops.reference.norm import gated_rms_norm, widen
from corex_ops.reference.sequences import is_live, rows_where, write_slots


def _updated(state: Tensor, write: Tensor, key: Tensor, decay: Tensor) -> Tensor:
    return decay[..., None, None] * state + write[..., None] * widen(key)[..., None, :]


def _true_states(state: Tensor, ring: list[Tensor], held: Tensor) -> Tensor:
    """All are of the batch's sequences. held: (B, Hv)."""
    for entry in range(ring[0].shape[2]):
        later = _updated(state, *(part[:, :, entry] for part in ring))
        state = torch.where((entry < held)[..., None, None], later, state)
    return state


def gdn_replay(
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
    writes: Tensor,
    keys: Tensor,
    decays: Tensor,
    counts: Tensor,
    slots: Tensor,
    starts: Tensor | None = None,
    accepted: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    if qkv.shape[0] == 0 or slots.shape[0] == 0:
        return gate.new_zeros(gate.shape)
    most, heads = counts.shape[2], state.shape[1]
    if starts is None or accepted is None:
        starts, accepted = torch.arange(len(slots) + 1, device=qkv.device), torch.ones_like(slots)
        most = 1
    places = slots.long().clamp(min=0)
    lengths = torch.where(is_live(slots, null_slot), starts.diff(), 0)
    *ring, totals = (pool[places] for pool in (writes, keys, decays, counts))
    held = totals.gather(2, drafts_kept(accepted)[:, None].expand(-1, heads, -1))[..., 0]
    current = _true_states(state[places], ring, held)
    overflows = held + lengths[:, None] > decays.shape[2]
    stored = torch.where(overflows[..., None, None], current, state[places])
    held = torch.where(overflows, 0, held)
    entries = torch.arange(decays.shape[2], device=qkv.device)

    def advance(step: int, at: Tensor, is_real: Tensor, window: Tensor) -> Tensor:
        query, key, value = split_heads(gdn_conv(qkv[at], conv_weight, window), state)
        query, unit_key = gdn_qk_map(query, key, heads, normalize=True)[..., None].unbind()
        key = widen(key).repeat_interleave(heads // key.shape[1], dim=1)
        beta, decay = gdn_gates(b[at], a[at], a_log, dt_bias)[..., None].unbind()
        scale = torch.rsqrt(key.square().sum(-1, keepdim=True) + 1e-6)
        write = beta * scale * (value - decay * (current @ unit_key)[..., 0])
        current.copy_(_updated(current, write, key, decay[..., 0]))
        is_new = (entries == held[..., None] + step) & is_real[:, None, None]
        for part, new in zip((*ring[:2], ring[2][..., None]), (write, key, decay), strict=True):
            part.copy_(torch.where(is_new[..., None], new[:, :, None], widen(part)))
        totals[:, :, step] = rows_where(is_real, held + step + 1, totals[:, :, step])
        return gated_rms_norm((current @ query)[..., 0], gate[at], norm_weight, eps)

    out = through_drafts(advance, gate, conv_state, most, places, starts, lengths, accepted)
    pools = state, writes, keys, decays, counts
    for pool, values in zip(pools, (stored, *ring, totals), strict=True):
        write_slots(pool, places, values, lengths > 0)
    return out


def gdn_settle(
    state: Tensor,
    writes: Tensor,
    keys: Tensor,
    decays: Tensor,
    counts: Tensor,
    slots: Tensor,
    has_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_slots: Tensor | None = None,
) -> None:
    if slots.shape[0] == 0:
        return
    live, places = is_live(slots, null_slot), slots.long().clamp(min=0)
    *ring, totals = (pool[places] for pool in (writes, keys, decays, counts))
    settled = _true_states(state[places], ring, totals[..., 0])
    write_slots(state, places, settled, live if has_state is None else live & has_state)
    for each in (slots,) if checkpoint_slots is None else (slots, checkpoint_slots):
        wanted = live & is_live(each, null_slot)
        write_slots(counts, each.long().clamp(min=0), torch.zeros_like(totals), wanted)
