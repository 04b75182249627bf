"""Takes each sequence of a batch through a recurrence whose states lie in a pool."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from corex_ops.support import may_read_values

# Takes states (B, ...), a length and inputs (B, L, ...), and gives outputs (B, L, ...) and the new
# states. The length is None, or a tensor (1,) that counts the tokens that are not filler.
Advance = Callable[..., tuple[Tensor, Tensor]]


def rows_where(condition: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(condition.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)


def is_live(slots: Tensor, null_slot: int) -> Tensor:
    return (slots >= 0) & (slots != null_slot)


def of_tokens(holds: Tensor, starts: Tensor | None, tokens: int) -> Tensor:
    """For each token, whether it is in a sequence for which `holds` (B,) is true."""
    if starts is None:
        return holds
    token = torch.arange(tokens, device=starts.device)[:, None]
    return ((token >= starts[:-1]) & (token < starts[1:]) & holds).any(dim=1)


def copy_slots(pool: Tensor, sources: Tensor, targets: Tensor, wanted: Tensor) -> None:
    """One at a time, since an unwanted copy writes slot 0 back, which a wanted one may change."""
    pairs = torch.where(wanted, torch.stack([sources, targets]), 0)
    for source, target in pairs.T[:, :, None]:
        pool[target] = pool[source]


def write_slots(pool: Tensor, slots: Tensor, values: Tensor, wanted: Tensor) -> None:
    """The unwanted rows repeat a wanted write, so that no two values race for one slot."""
    everyone = torch.arange(slots.shape[0], device=pool.device)
    source = torch.where(wanted, everyone, wanted.int().argmax())
    pool[slots[source]] = rows_where(wanted, values.to(pool.dtype), pool[slots])[source]


def prefixes(
    slots: Tensor, starts: Tensor, has_state: Tensor | None, lengths: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The batch of the wanted sequences' first `lengths` tokens, with the rest as padding."""
    cuts = starts[:-1] + torch.where(wanted, lengths, 0)
    edges = torch.cat([torch.stack([starts[:-1], cuts], dim=1).flatten(), starts[-1:]])
    both = torch.stack([slots, torch.full_like(slots, -1)], dim=1).flatten()
    return both, edges, None if has_state is None else has_state.repeat_interleave(2)


def advance_pool(
    advance: Advance,
    inputs: Sequence[Tensor],
    out: Tensor,
    pool: Tensor,
    slots: Tensor | None,
    starts: Tensor | None,
    has_state: Tensor | None,
    null_slot: int,
) -> Tensor:
    """Advances each live sequence's state in `pool`, and fills in its part of the zeros `out`."""
    count = out.shape[0] if starts is None else starts.shape[0] - 1
    if count == 0 or out.shape[0] == 0:
        return out
    slots = torch.arange(count, device=pool.device) if slots is None else slots.long()
    live = is_live(slots, null_slot)
    slots = slots.clamp(min=0)
    has_state = live if has_state is None else has_state
    if starts is None:
        old = rows_where(has_state, pool[slots], 0)
        outputs, last = advance(old, None, *(x[:, None] for x in inputs))
        write_slots(pool, slots, last, live)
        return out.copy_(rows_where(live, outputs[:, 0], 0))
    starts, steps = starts.long(), torch.arange(out.shape[0], device=out.device)
    lengths = torch.where(live, starts.diff(), 0)
    if may_read_values(starts):
        for b, (first, size) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=False)):
            if size > 0:
                span, state = slice(first, first + size), pool[int(slots[b])]
                old = state if has_state[b] else torch.zeros_like(state)
                outputs, last = advance(old[None], None, *(x[None, span] for x in inputs))
                out[span], state[...] = outputs[0], last[0]
        return out
    # With nothing read back, each sequence is filled up with zeros to the whole batch's length.
    for b in range(count):
        slot, start, length = slots[b : b + 1], starts[b : b + 1], lengths[b : b + 1]
        tokens = (start + steps).clamp(max=out.shape[0] - 1)
        filled = [rows_where(steps < length, x[tokens], 0)[None] for x in inputs]
        old = pool[slot]
        outputs, last = advance(rows_where(has_state[b : b + 1], old, 0), length, *filled)
        pool[slot] = rows_where(length > 0, last.to(pool.dtype), old)
        step = steps - start
        outputs = outputs[0][step.clamp(min=0)].to(out.dtype)
        out.copy_(rows_where((step >= 0) & (step < length), outputs, out))
    return out
