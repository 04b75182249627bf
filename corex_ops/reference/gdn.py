"""Gated DeltaNet. With `starts`, these read the sequences' offsets back to the host."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops.reference.norm import gated_rms_norm, widen

# Takes states (B, ...) and inputs (B, L, ...), and gives outputs (B, L, ...) and the new states.
_Advance = Callable[..., tuple[Tensor, Tensor]]


def _rows_where(condition: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(condition.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)


def _advance_pool(
    advance: _Advance,
    inputs: Sequence[Tensor],
    out: Tensor,
    pool: Tensor,
    slots: Tensor | None,
    starts: Tensor | None,
    has_state: Tensor | None,
    null_slot: int,
) -> Tensor:
    """Advances each live sequence's state in `pool`, and fills in its part of the zeros `out`."""
    count = len(out) if starts is None else len(starts) - 1
    if count == 0:
        return out
    everyone = torch.arange(count, device=pool.device)
    slots = everyone if slots is None else slots.long()
    live = (slots >= 0) & (slots != null_slot)

    if starts is not None:
        offsets = starts.tolist()
        for b in live.nonzero().flatten().tolist():
            tokens, state = slice(offsets[b], offsets[b + 1]), pool[slots[b].item()]  # type: ignore[index]
            if tokens.start < tokens.stop:
                first = state if has_state is None or has_state[b] else torch.zeros_like(state)
                outputs, last = advance(first[None], *(x[None, tokens] for x in inputs))
                out[tokens] = outputs[0]
                state.copy_(last[0])
        return out

    slots = slots.clamp(min=0)
    old = pool[slots]
    first = old if has_state is None else _rows_where(has_state, old, 0)
    outputs, last = advance(first, *(x[:, None] for x in inputs))
    # Padding repeats a live sequence's write, so that no two different values race for one slot.
    source = torch.where(live, everyone, live.int().argmax())
    pool[slots[source]] = _rows_where(live, last.to(pool.dtype), old)[source]
    return _rows_where(live, outputs[:, 0], 0).to(out.dtype)


def gdn_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    def advance(history: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        length = tokens.shape[1]
        window = torch.cat([widen(history).transpose(1, 2), widen(tokens)], dim=1)
        total = window[:, :length] * weight[:, 0]
        for tap in range(1, weight.shape[1]):
            total = total + window[:, tap : tap + length] * weight[:, tap]
        return F.silu(widen(total.to(x.dtype))), window[:, length:].transpose(1, 2)

    out = x.new_zeros(x.shape)
    return _advance_pool(advance, [x], out, state, slots, starts, has_state, null_slot)


def gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Beta, and the factor by which the state decays."""
    log_decay = -widen(a_log).exp() * F.softplus(widen(a) + widen(dt_bias))
    return torch.sigmoid(widen(b)), log_decay.exp()


def unit_length(x: Tensor) -> Tensor:
    x = widen(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def split_heads(qkv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q and k (T, Hk, Dk) and v (T, Hv, Dv), for a state (slots, Hv, Dv, Dk)."""
    _, heads, value_size, key_size = state.shape
    key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
    query, key, value = qkv.split([key_heads * key_size] * 2 + [heads * value_size], dim=1)
    keys = (key_heads, key_size)
    return query.unflatten(1, keys), key.unflatten(1, keys), value.unflatten(1, (heads, value_size))


def _recur(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    state, outputs = widen(state), []
    for t in range(query.shape[1]):
        state = state * decay[:, t, :, None, None]
        delta = beta[:, t, :, None] * (value[:, t] - (state * key[:, t, :, None]).sum(-1))
        state = state + delta[..., None] * key[:, t, :, None]
        outputs.append((state * query[:, t, :, None]).sum(-1))
    return torch.stack(outputs, dim=1), state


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
    repeats = value.shape[1] // key.shape[1]
    query = (unit_length(query) * key.shape[2] ** -0.5).repeat_interleave(repeats, dim=1)
    key = unit_length(key).repeat_interleave(repeats, dim=1)
    inputs = query, key, value, *gates(b, a, a_log, dt_bias)
    out = key.new_zeros(value.shape)
    return _advance_pool(_recur, inputs, out, state, slots, starts, has_state, null_slot)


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
    return out if slots is None else _rows_where((slots >= 0) & (slots != null_slot), out, 0)
