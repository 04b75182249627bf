"""What `sample` does to logits (R, V) before it draws. Each table here has a row for each of R."""

import torch
from torch import Tensor

from corex_ops.sampling import LARGEST


def without_nan(values: Tensor) -> Tensor:
    return values.nan_to_num(-torch.inf, LARGEST, -torch.inf)


def bits_of(words: Tensor, size: int) -> Tensor:
    shifts = torch.arange(32, device=words.device, dtype=torch.int32)
    return (words[..., None] >> shifts & 1).flatten(1)[:, :size].bool()


def masked(logits: Tensor, bitmask: Tensor, mask_rows: Tensor | None) -> Tensor:
    """With -inf for each token whose bit is clear in its row's mask."""
    if mask_rows is not None:
        everything = bitmask.new_full((1, bitmask.shape[1]), -1)
        bitmask = torch.cat([everything, bitmask])[mask_rows.long() + 1]
    return logits.masked_fill(~bits_of(bitmask, logits.shape[1]), -torch.inf)


def columns_of(table: Tensor) -> Tensor:
    return torch.arange(table.shape[1], device=table.device)


def spread(ids: Tensor, amounts: Tensor, size: int) -> Tensor:
    """(R, size): for each token, the sum of the amounts of its places in `ids`."""
    ids = ids.long()
    places = ids.where((ids >= 0) & (ids < size), size)
    return amounts.new_zeros(len(ids), size + 1).scatter_add(1, places, amounts)[:, :size]


def listed(ids: Tensor, count: Tensor, size: int) -> Tensor:
    """Whether each token is among the first `count` of `ids`."""
    return spread(ids, (columns_of(ids) < count).long(), size) > 0


def penalized(
    values: Tensor, settings: dict[str, Tensor], counts: Tensor, in_prompt: Tensor | bool
) -> Tensor:
    repetition, frequency, presence = (
        settings[name].to(values.dtype) for name in ("repetition", "frequency", "presence")
    )
    scaled = values * torch.where(values > 0, 1 / repetition, repetition)
    values = torch.where((counts > 0) | in_prompt, scaled, values)
    return values - frequency * counts - presence * (counts > 0)


def ends_of_bad_words(
    tokens: Tensor, starts: Tensor, count: Tensor, latest: Tensor, size: int
) -> Tensor:
    """Whether each token would complete a bad word. `latest` is the output, last token first."""
    length = tokens.shape[1]
    ends = starts[:, 1:].long().where(columns_of(starts)[1:] <= count, length + 1)
    ends = torch.cat([ends, ends.new_full((len(ends), 1), length + 1)], 1)
    places = columns_of(tokens).expand_as(tokens).contiguous()
    word = torch.searchsorted(ends, places, right=True)
    before_end = ends.gather(1, word) - 1 - places
    differs = (before_end > 0) & (latest.gather(1, (before_end - 1).clamp(0)) != tokens)
    is_broken = torch.zeros_like(ends).scatter_add(1, word, differs.long()).gather(1, word) > 0
    return spread(tokens, ((before_end == 0) & ~is_broken).long(), size) > 0


def truncated(values: Tensor, settings: dict[str, Tensor]) -> Tensor:
    """Over the temperature, with -inf for what min-p, top-k and top-p drop. Greedy rows stay."""
    temperature, top_k = settings["temperature"], settings["top_k"]
    is_greedy = ~(temperature > 0)
    divisor = temperature.masked_fill(is_greedy, 1).double()
    ordered, order = values.double().sort(dim=1, descending=True, stable=True)
    weights = ((ordered - ordered[:, :1]) / divisor).exp()
    is_kept = (weights >= settings["min_p"]) & ((columns_of(order) < top_k) | (top_k <= 0))
    weights = weights * is_kept
    share = settings["top_p"] * weights.sum(1, keepdim=True)
    is_kept &= (weights.cumsum(1) - weights < share) | (settings["top_p"] >= 1)
    is_kept |= is_greedy | (columns_of(order) == 0)
    return (values / divisor).masked_fill(~is_kept.scatter(1, order, is_kept), -torch.inf)
