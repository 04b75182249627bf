"""From logits to the tokens of a step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops.reference import logit_edits as edits
from corex_ops.reference import noise
from corex_ops.reference.norm import widen
from corex_ops.sampling import unpack_settings


def _draw(
    values: Tensor,
    settings: dict[str, Tensor],
    position: Tensor,
    draft: Tensor,
    proposed: Tensor | None,
    rate: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each row's token, and whether that is its accepted `draft`, which is -1 for none."""
    tokens, seed = edits.columns_of(values), settings["seed"]
    is_random, has_draft = settings["temperature"] > 0, draft >= 0
    chance, is_kept = noise.chance(seed, position), values > -torch.inf
    scores = (values - values.amax(1, keepdim=True)).masked_fill(~is_kept, -torch.inf)
    p = scores.softmax(1)
    if rate is not None:
        scores = scores.masked_fill(is_random & (tokens == draft), -torch.inf)
    if proposed is not None:
        temperature = settings["draft_temperature"]
        was_drawn = has_draft & is_random & (temperature > 0)
        proposed = edits.without_nan(proposed.double())[:, : len(tokens)]
        q = ((proposed - proposed.amax(1, keepdim=True)) / temperature).softmax(1).nan_to_num(0)
        q = F.pad(q, (0, len(tokens) - q.shape[1]))
        scores = torch.where(was_drawn, (p - q).clamp(0).log(), scores)
    scores = torch.where(is_random, scores + noise.gumbel(seed, position, tokens), scores)
    # If no kept token has a score, the first of them wins.
    scores = scores.clamp(torch.finfo(scores.dtype).min).masked_fill(~is_kept, -torch.inf)
    token = scores.argmax(1, keepdim=True)
    is_accepted = token == draft
    if rate is not None:
        is_accepted = chance < rate
    elif proposed is not None:
        of_draft = [each.gather(1, draft.clamp(0)) for each in (p, q)]
        is_accepted = torch.where(was_drawn, of_draft[0] > chance * of_draft[1], is_accepted)
    is_accepted = is_accepted & has_draft & is_kept.any(1, keepdim=True)
    return torch.where(is_accepted, draft, token), is_accepted


def _mark(seen: Tensor, slot: Tensor, token: Tensor, is_marked: Tensor) -> None:
    bit = (slot * seen.shape[1] * 32 + token).where(is_marked, -1).flatten().sort().values
    is_first = (bit >= 0) & (bit != F.pad(bit, (1, 0), value=-1)[:-1])
    words = bit.new_zeros(seen.numel()).scatter_add(0, bit.clamp(0) // 32, is_first << bit % 32)
    seen |= words.view_as(seen).int()


class _Rows:
    """Whose each row of a step is. `s` holds its settings."""

    def __init__(
        self,
        rows: int,
        size: int,
        settings: Tensor,
        slots: Tensor,
        positions: Tensor,
        indices: Tensor | None,
        max_drafts: int,
        starts: Tensor | None,
        token_ids: Tensor | None,
    ) -> None:
        requests, row = len(slots), torch.arange(rows, device=slots.device)
        starts = torch.arange(requests + 1, device=row.device) if starts is None else starts.long()
        indices = row if indices is None else indices.long()
        request = torch.searchsorted(starts.contiguous(), row, right=True) - 1
        request = request.clamp(0, requests - 1)
        first, end, slot = starts[request], starts[request + 1], slots.long()[request]
        self.row, self.size, self.max_drafts, self.starts = row, size, max_drafts, starts
        self.is_owned = ((slot >= 0) & (row >= first) & (row < end))[:, None]
        self.slot = slot.clamp(0)
        self.place, self.left = (row - first)[:, None], (end - row - 1)[:, None]
        self.s = unpack_settings(settings[self.slot])
        self.position = positions.long()[indices, None]
        self.fed = torch.full_like(row, -1) if token_ids is None else token_ids.long()[indices]

    def fed_at(self, distance: Tensor) -> Tensor:
        """The draft of the row so far on, or -1. Inside the prefill, drafts only fill places."""
        token = self.fed[(self.row[:, None] + distance).clamp(0, len(self.row) - 1)]
        is_draft = (self.place + distance > 0) & (distance <= self.left)
        is_draft = is_draft & (self.position - self.place >= self.s["prefill_length"])
        return token.where(is_draft & (token >= 0) & (token < self.size), -1)

    def limit_top_k(self, most: int) -> None:
        self.s["top_k"] = self.s["top_k"].where(self.s["top_k"] > 0, most).clamp(max=most)

    def edited(
        self,
        logits: Tensor,
        bitmask: Tensor | None,
        mask_rows: Tensor | None,
        counts: Tensor | None,
        prompt_bits: Tensor | None,
        allowed: Tensor | None,
        bias_ids: Tensor | None,
        bias: Tensor | None,
        stops: Tensor | None,
        word_tokens: Tensor | None,
        word_starts: Tensor | None,
        history: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """After masks, bias and penalties, and whether each row's stop tokens had to yield."""
        s, slot, position, size = self.s, self.slot, self.position, self.size
        values = widen(logits)
        if bias_ids is not None and bias is not None:
            amounts = bias[slot].where(edits.columns_of(bias) < s["biased"], 0)
            values = values + edits.spread(bias_ids[slot], amounts.to(values.dtype), size)
        drafts = self.fed_at(-torch.arange(self.max_drafts + 1, device=slot.device))
        repeats = edits.spread(drafts, torch.ones_like(drafts), size)
        repeats = repeats if counts is None else repeats + counts[slot]
        in_prompt = prompt_bits is not None and edits.bits_of(prompt_bits[slot], size)
        values = edits.without_nan(edits.penalized(values, s, repeats, in_prompt))
        if bitmask is not None:
            values = edits.masked(values, bitmask, mask_rows)
        is_out = ~self.is_owned
        if allowed is not None:
            is_out = is_out | (s["allowed"] > 0) & ~edits.listed(allowed[slot], s["allowed"], size)
        if word_tokens is not None and word_starts is not None and history is not None:
            back = torch.arange(word_tokens.shape[1] + 1, device=slot.device)
            earlier = history[slot[:, None], (position - back).clamp(0, history.shape[1] - 1)]
            latest = torch.where(back < self.place, self.fed_at(-back), earlier)
            latest = latest.where(position - back >= s["prompt_length"], -1)
            words = word_tokens[slot], word_starts[slot], s["bad_words"]
            is_out = is_out | edits.ends_of_bad_words(*words, latest, size)
        values = values.masked_fill(is_out, -torch.inf)
        if stops is None:
            return values, torch.zeros_like(self.is_owned)
        is_held = edits.listed(stops[slot], s["stops"] * (position + 1 < s["min_length"]), size)
        others = values.masked_fill(is_held, -torch.inf)
        must_stop = (s["stops_yield"] != 0) & others.isneginf().all(1, keepdim=True)
        return torch.where(must_stop, values, others), must_stop

    def drawn(
        self, values: Tensor, draft_logits: Tensor | None, rates: Tensor | None, seen: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The results of `sample`, from what the cuts have left."""
        s, slot, position, starts = self.s, self.slot, self.position, self.starts
        max_drafts = self.max_drafts
        step = self.place[:, 0].clamp(0, max(max_drafts - 1, 0))
        proposed = draft_logits[slot, step] if draft_logits is not None and max_drafts else None
        rate = rates[step, None] if rates is not None and max_drafts else None
        draft = self.fed_at(torch.ones_like(position))
        token, is_accepted = _draw(values, s, position, draft, proposed, rate)
        gets_tokens = self.is_owned & (position + self.left + 1 >= s["prefill_length"])
        if seen is not None:
            has_penalties = (s["repetition"] != 1) | (s["frequency"] != 0) | (s["presence"] != 0)
            _mark(seen, slot[:, None], token, gets_tokens & has_penalties)

        lengths, column = starts.diff()[:, None], torch.arange(max_drafts + 1, device=slot.device)
        own = (starts[:-1, None] + column).clamp(max=len(values) - 1)
        is_own = (column < lengths) & self.is_owned[own, 0]
        is_answered = (is_own & gets_tokens[own, 0])[:, 0]
        num_sampled = (is_accepted[own, 0] & is_own).cumprod(1).sum(1) + 1
        num_rejected = lengths[:, 0] - num_sampled
        numbers = (num_sampled * is_answered).int(), (num_rejected * is_answered).int()
        return token[own, 0].where(is_own, -1), *numbers, token[:, 0]


def sample(
    logits: Tensor,
    settings: Tensor,
    slots: Tensor,
    positions: Tensor,
    indices: Tensor | None = None,
    max_drafts: int = 0,
    starts: Tensor | None = None,
    token_ids: Tensor | None = None,
    draft_logits: Tensor | None = None,
    rates: Tensor | None = None,
    bitmask: Tensor | None = None,
    mask_rows: Tensor | None = None,
    counts: Tensor | None = None,
    seen: Tensor | None = None,
    prompt_bits: Tensor | None = None,
    allowed: Tensor | None = None,
    bias_ids: Tensor | None = None,
    bias: Tensor | None = None,
    stops: Tensor | None = None,
    word_tokens: Tensor | None = None,
    word_starts: Tensor | None = None,
    history: Tensor | None = None,
    processed: Tensor | None = None,
    static_inputs: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Draws a token from each row of logits (R, V), and verifies drafts.

    Request b has the rows from starts[b] to starts[b + 1], or else row b. Its `settings` and its
    tables are at row slots[b], and -1 is padding. Row r follows token_ids[indices[r]], which is at
    positions[indices[r]]. The tokens of a request's later rows are its drafts.

    Returns the tokens (B, max_drafts + 1), how many of them count (B,), how many rows were rejected
    (B,), and the tokens again by row (R,). docs/sampling.md describes the other arguments.
    """
    batch = settings, slots, positions, indices, max_drafts, starts, token_ids
    rows = _Rows(len(logits), logits.shape[1], *batch)
    lists = allowed, bias_ids, bias, stops, word_tokens, word_starts, history
    values, _ = rows.edited(logits, bitmask, mask_rows, counts, prompt_bits, *lists)
    values = edits.truncated(values, rows.s)
    if processed is not None:
        processed.copy_(values)
    return rows.drawn(values, draft_logits, rates, seen)


def offer_tokens(
    logits: Tensor,
    first_token: int,
    vocabulary: int,
    count: int,
    settings: Tensor,
    slots: Tensor,
    positions: Tensor,
    indices: Tensor | None = None,
    max_drafts: int = 0,
    starts: Tensor | None = None,
    token_ids: Tensor | None = None,
    bitmask: Tensor | None = None,
    mask_rows: Tensor | None = None,
    counts: Tensor | None = None,
    seen: Tensor | None = None,
    prompt_bits: Tensor | None = None,
    allowed: Tensor | None = None,
    bias_ids: Tensor | None = None,
    bias: Tensor | None = None,
    stops: Tensor | None = None,
    word_tokens: Tensor | None = None,
    word_starts: Tensor | None = None,
    history: Tensor | None = None,
    static_inputs: bool = False,
) -> Tensor:
    """What one part of a vocabulary has for `sample_offers`: each row's top-k, at most `count`.

    The logits (R, Vp) are those from `first_token` on, which is a multiple of 32. The other
    arguments are as for `sample` on the whole `vocabulary`.

    Returns (R, count, 2) in float32: a logit after masks, bias and penalties, and its id, the best
    first. The rest is (-inf, 0). A stop token that is offered for want of any other has -1 - id.
    """
    batch = settings, slots, positions, indices, max_drafts, starts, token_ids
    rows = _Rows(len(logits), vocabulary, *batch)
    rows.limit_top_k(count)
    around = first_token, vocabulary - first_token - logits.shape[1]
    lists = allowed, bias_ids, bias, stops, word_tokens, word_starts, history
    whole = F.pad(logits, around, value=-torch.inf)
    values, has_yielded = rows.edited(whole, bitmask, mask_rows, counts, prompt_bits, *lists)
    values = F.pad(values, (0, count), value=-torch.inf)
    values, ids = (each[:, :count] for each in values.sort(dim=1, descending=True, stable=True))
    wanted = rows.s["top_k"].where(rows.s["temperature"] > 0, 1)
    is_out = values.isneginf() | (edits.columns_of(ids) >= wanted)
    ids = torch.where(has_yielded, -1 - ids, ids).masked_fill(is_out, 0)
    return torch.stack([values.masked_fill(is_out, -torch.inf).float(), ids.float()], 2)


def sample_offers(
    offers: Tensor,
    vocabulary: int,
    settings: Tensor,
    slots: Tensor,
    positions: Tensor,
    indices: Tensor | None = None,
    max_drafts: int = 0,
    starts: Tensor | None = None,
    token_ids: Tensor | None = None,
    draft_logits: Tensor | None = None,
    rates: Tensor | None = None,
    seen: Tensor | None = None,
    static_inputs: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`sample`, from what `offer_tokens` gave for each of P parts: (P, R, count, 2).

    A request with no top-k, or with one above `count`, is sampled as if it had that.
    P * count is at most 512.
    """
    batch = settings, slots, positions, indices, max_drafts, starts, token_ids
    rows = _Rows(offers.shape[1], vocabulary, *batch)
    rows.limit_top_k(offers.shape[2])
    offered, ids = edits.without_nan(offers).transpose(0, 1).flatten(1, 2).unbind(2)
    is_offer = (offered > -torch.inf) & rows.is_owned
    ids = torch.where((is_offer & (ids >= 0)).any(1, keepdim=True), ids, -1 - ids)
    places = ids.where(is_offer & (ids >= 0) & (ids < vocabulary), vocabulary).long()
    values = offered.new_full((len(ids), vocabulary + 1), -torch.inf).scatter(1, places, offered)
    return rows.drawn(edits.truncated(values[:, :vocabulary], rows.s), draft_logits, rates, seen)
