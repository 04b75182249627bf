"""Gated DeltaNet."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops.reference.norm import gated_rms_norm, widen
from corex_ops.reference.sequences import (
    advance_pool,
    is_live,
    rows_where,
    write_slots,
)

_CHUNK = 64


def gdn_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    def advance(history: Tensor, length: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        count, taps = tokens.shape[1], weight.shape[1]
        window = torch.cat([widen(history).transpose(1, 2), widen(tokens)], dim=1)
        total = window[:, :count] * weight[:, 0]
        for tap in range(1, taps):
            total = total + window[:, tap : tap + count] * weight[:, tap]
        if length is None:
            kept = window[:, count:]
        else:
            kept = window[:, length + torch.arange(taps - 1, device=x.device)]
        return F.silu(widen(total.to(x.dtype))), kept.transpose(1, 2)

    out = x.new_zeros(x.shape)
    return advance_pool(advance, [x], out, state, slots, starts, has_state, null_slot)


def gdn_gates(
    b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, round_beta: bool = False
) -> Tensor:
    beta = torch.sigmoid(widen(b))
    log_decay = -widen(a_log).exp() * F.softplus(widen(a) + widen(dt_bias))
    return torch.stack([widen(beta.to(b.dtype)) if round_beta else beta, log_decay.exp()])


def unit_length(x: Tensor) -> Tensor:
    x = widen(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def gdn_qk_map(query: Tensor, key: Tensor, heads: int, normalize: bool = False) -> Tensor:
    prepare = unit_length if normalize else widen
    both = torch.stack([prepare(query) * key.shape[2] ** -0.5, prepare(key)])
    return both.repeat_interleave(heads // key.shape[1], dim=2)


def split_heads(qkv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q and k (T, Hk, Dk) and v (T, Hv, Dv), for a state (slots, Hv, Dv, Dk)."""
    _, heads, value_size, key_size = state.shape
    key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
    query, key, value = qkv.split([key_heads * key_size] * 2 + [heads * value_size], dim=1)
    keys = (key_heads, key_size)
    return query.unflatten(1, keys), key.unflatten(1, keys), value.unflatten(1, (heads, value_size))


def _invert_unit_lower(lower: Tensor) -> Tensor:
    """The inverse of I + `lower`, which is strictly lower triangular, from products alone.

    Each round joins the inverses of neighbouring diagonal blocks. A power series would also do
    without `solve_triangular`, which CoreX lacks, but cancels ruinously when keys repeat.
    """
    index = torch.arange(lower.shape[-1], device=lower.device)
    apart = index[:, None] ^ index
    inverse, size = (apart == 0).to(lower.dtype) - lower * (apart == 1), 2
    while size < lower.shape[-1]:
        inverse = inverse - inverse @ (lower * (apart // size == 1)) @ inverse
        size *= 2
    return inverse


def _advance_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """state is (B, Hv, Dv, Dk), and the rest are (B, Hv, tokens, size).

    A token writes beta times the part of its value that the state does not yet predict. That
    depends on the chunk's earlier writes, so all of them solve one triangular system.
    """
    index = torch.arange(key.shape[2], device=key.device)
    from_start = decay.cumprod(dim=2)
    between = torch.where(index[:, None] > index, decay, 1).cumprod(dim=2).tril()
    inverse = _invert_unit_lower((beta * between * (key @ key.mT)).tril(-1))
    writes = inverse @ (beta * (value - from_start * (key @ state.mT)))
    output = from_start * (query @ state.mT) + (between * (query @ key.mT)) @ writes
    return output, state * from_start[:, :, -1:] + (writes.mT * between[:, :, -1:]) @ key


def _recur(
    state: Tensor,
    length: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    decay: Tensor,
) -> tuple[Tensor, Tensor]:
    if length is not None:
        is_real = torch.arange(decay.shape[1], device=decay.device) < length
        decay = torch.where(is_real[:, None], decay, 1)
    state, outputs = state.to(key.dtype), []
    inputs = query, key, value, beta[..., None], decay[..., None]
    for chunk in zip(*[x.transpose(1, 2).split(_CHUNK, dim=2) for x in inputs], strict=True):
        output, state = _advance_chunk(state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def gdn_recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    decay: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
    in_chunks: bool = False,
) -> Tensor:
    repeats = value.shape[1] // key.shape[1]
    inputs = [widen(x).repeat_interleave(repeats, dim=1) for x in (query, key)]
    inputs += [widen(x) for x in (value, beta, decay)]
    out = inputs[0].new_zeros(value.shape)
    return advance_pool(_recur, inputs, out, state, slots, starts, has_state, null_slot)


def gdn_delta_rule(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    query, key, value = split_heads(qkv, state)
    query, key = gdn_qk_map(query, key, key.shape[1], normalize=True).unbind()
    beta, decay = gdn_gates(b, a, a_log, dt_bias).unbind()
    return gdn_recurrence(
        query, key, value, beta, decay, state, slots, starts, has_state, null_slot
    )


def gdn_decode(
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
    null_slot: int = -1,
) -> Tensor:
    mixed = gdn_conv(qkv, conv_weight, conv_state, slots, null_slot=null_slot)
    core = gdn_delta_rule(mixed, b, a, a_log, dt_bias, state, slots, null_slot=null_slot)
    out = gated_rms_norm(core, gate, norm_weight, eps)
    return out if slots is None else rows_where(is_live(slots, null_slot), out, 0)


def drafts_kept(accepted: Tensor) -> Tensor:
    return (accepted.long() - 1).clamp(min=0)[:, None]


def through_drafts(
    advance: Callable[[int, Tensor, Tensor, Tensor], Tensor],
    gate: Tensor,
    conv_state: Tensor,
    most: int,
    places: Tensor,
    starts: Tensor,
    lengths: Tensor,
    accepted: Tensor,
) -> Tensor:
    """The outputs of `advance` for each of `most` steps, with the convolution's inputs kept.

    It takes the step, each sequence's token, whether that is real, and the histories to move on.
    """
    tokens, history = gate.shape[0], conv_state.shape[2] - most + 1
    out = gate.new_zeros((tokens + 1, *gate.shape[1:]))  # The last row takes what is no token.
    if tokens == 0 or places.shape[0] == 0:
        return out[:tokens]
    inputs = conv_state[places]
    columns = drafts_kept(accepted) + torch.arange(history, device=gate.device)
    window = inputs.gather(2, columns[:, None].expand(-1, inputs.shape[1], -1))
    for step in range(most):
        is_real, at = step < lengths, (starts[:-1].long() + step).clamp(max=tokens - 1)
        out[torch.where(is_real, at, tokens)] = advance(step, at, is_real, window)
        latest = inputs[:, :, step : step + history]
        latest.copy_(rows_where(is_real, window, latest))
    write_slots(conv_state, places, inputs, lengths > 0)
    return out[:tokens]


def gdn_verify(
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
    slots: Tensor,
    starts: Tensor,
    accepted: Tensor,
    null_slot: int = -1,
) -> Tensor:
    places = slots.long().clamp(min=0)
    current = state[places.gather(1, drafts_kept(accepted))[:, 0]]
    weights = conv_weight, a_log, dt_bias, norm_weight, eps

    def advance(step: int, at: Tensor, is_real: Tensor, window: Tensor) -> Tensor:
        result = gdn_decode(qkv[at], gate[at], b[at], a[at], *weights, window, current)
        write_slots(state, places[:, step], current, is_real & is_live(slots[:, step], null_slot))
        return result

    lengths = torch.where(is_live(slots[:, 0], null_slot), starts.diff(), 0)
    batch = places[:, 0], starts, lengths, accepted
    return through_drafts(advance, gate, conv_state, slots.shape[1], *batch)
