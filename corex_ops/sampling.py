"""What a request asks of `sample`, and how that is packed for the device."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_TOKENS = 1 << 18  # in a vocabulary
MOST_OFFERS = 512  # for a row, from all parts of a vocabulary
LARGEST = float.fromhex("0x1.fffffep127")  # float32, which stands for infinity
_FLOATS, _INTEGERS = 7, 9
_LAYOUT = struct.Struct(f"<{_FLOATS}f{_INTEGERS}iQ")  # `Settings`, in kernels/sampling/sample.h
WORDS = _LAYOUT.size // 4
_OF_DRAFTS = {"draft_logits", "rates"}
_OF_EDITS = {"bitmask", "mask_rows", "counts", "prompt_bits", "allowed", "bias_ids", "bias"}
_OF_EDITS |= {"stops", "word_tokens", "word_starts", "history"}


class SamplingSettings(NamedTuple):
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    draft_temperature: float = 0.0  # at which drafts are drawn from `draft_logits`, if they are
    top_k: int = 0  # 0 is all
    prompt_length: int = 0  # bad words are looked for after it
    prefill_length: int = 0  # a shorter sequence gets no token yet
    min_length: int = 0  # a shorter one gets none of its `stops`
    stops_yield: int = 0  # 1: unless no other token is left
    # How much of its row in each table the request uses:
    allowed: int = 0
    biased: int = 0
    stops: int = 0
    bad_words: int = 0
    seed: int = 0

    def words(self) -> tuple[int, ...]:
        floats = [max(min(value, LARGEST), -LARGEST) for value in self[:_FLOATS]]
        packed = _LAYOUT.pack(*floats, *self[_FLOATS:-1], self.seed % 2**64)
        return struct.unpack(f"<{WORDS}i", packed)


def pack_settings(requests: Iterable[SamplingSettings], device: Any = None) -> Tensor:
    """The `settings` of `sample`, with a row for each of `requests`."""
    rows = [request.words() for request in requests]
    return torch.tensor(rows, dtype=torch.int32, device=device).view(-1, WORDS)


def unpack_settings(packed: Tensor) -> dict[str, Tensor]:
    """Each field, as a column (N, 1)."""
    floats, integers = packed[:, :_FLOATS].contiguous().view(torch.float32), packed[:, _FLOATS:]
    *plain, low, high = integers.long().split(1, 1)
    columns = *floats.split(1, 1), *plain, high << 32 | low & 0xFFFFFFFF
    return dict(zip(SamplingSettings._fields, columns, strict=True))


def split_arguments(arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of those that `sample` takes beside its logits: `offer_tokens`'s, and `sample_offers`'s."""
    of_offer = {name: value for name, value in arguments.items() if name not in _OF_DRAFTS}
    return of_offer, {name: value for name, value in arguments.items() if name not in _OF_EDITS}


def as_bits(flags: Tensor) -> Tensor:
    """Booleans (..., V) as int32 (..., ceil(V / 32)), with token 0 in the lowest bit."""
    padded = torch.nn.functional.pad(flags.int(), (0, -flags.shape[-1] % 32))
    shifts = torch.arange(32, dtype=torch.int32, device=flags.device)
    return (padded.unflatten(-1, (-1, 32)) << shifts).sum(-1, dtype=torch.int32)
