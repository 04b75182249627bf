"""Arguments for the sampling ops."""

import random
from itertools import accumulate

import torch

from corex_ops import SamplingSettings, pack_settings
from corex_ops.sampling import as_bits, split_arguments

MODEL_CARD = SamplingSettings(top_k=20, top_p=0.95, presence=1.5)


def one_request(logits, settings, first_position=0):
    """Every row is a step of the same request."""
    rows, device = len(logits), logits.device
    return {
        "logits": logits,
        "settings": pack_settings([settings], device),
        "slots": torch.zeros(rows, dtype=torch.int32, device=device),
        "positions": first_position + torch.arange(rows, device=device),
    }


def _random_settings(chance, size):
    def maybe(usual, *others):
        return chance.choice(others) if chance.random() < 0.4 else usual

    temperature = chance.choice([0, 0.5, 1, 1, 2])
    return SamplingSettings(
        temperature=temperature,
        top_p=maybe(1, 0.31, 0.93),
        min_p=maybe(0, 0.001, 0.2),
        repetition=maybe(1, 0.5, 2),
        frequency=maybe(0, -0.25, 0.5),
        presence=maybe(0, -1, 1.5),
        draft_temperature=temperature * chance.choice([0, 0.5, 1]),
        top_k=maybe(0, 1, 5, 20, 200, 600, size // 2),
        prompt_length=chance.choice([2, 7]),
        prefill_length=chance.choice([7, 7, 7, 7, 9, 30]),
        min_length=maybe(0, 10, 99),
        stops_yield=chance.randrange(2),
        allowed=chance.choice([0, 0, 0, 0, 2, 6]),
        biased=maybe(0, 1, min(size, 5)),
        stops=maybe(0, 1, 3),
        bad_words=maybe(0, 1, 4),
        seed=chance.getrandbits(64) - 2**63,
    )


def mixed_step(make, lengths, size, max_drafts=3, seed=0):
    """Requests of `lengths` rows, which use every table. All of those name the same few likely
    tokens, so that they meet. Penalties and biases are exact in float32."""
    chance, rows, slots = random.Random(seed), sum(lengths), len(lengths) + 2
    likely = chance.sample(range(size), min(size, 6))

    def tokens(*shape):
        return make.ints(likely)[make.ids(len(likely), *shape).long()].contiguous()

    def flags(count, share):
        return torch.rand(count, size, generator=make.generator, device=make.device) < share

    def peaked(*shape):
        values = make(*shape, size, dtype=torch.bfloat16, scale=2)
        values[..., likely] += 7
        return make(*shape, size).copy_(values)

    counts = (flags(slots, 0.05) * make.ids(4, slots, size)).int().contiguous()
    counts.scatter_(1, tokens(slots, 2).long(), 1)
    indices = make.ints(list(range(1, 2 * rows, 2)), torch.int64)
    positions = make.ints([0] * 2 * rows, torch.int64)
    positions[indices] = make.ints([8 + i for n in lengths for i in range(n)], torch.int64)
    bias_ids = [sorted(chance.sample(likely, min(size, 5))) for _ in range(slots)]
    return {
        "logits": peaked(rows),
        "settings": pack_settings(
            [_random_settings(chance, size) for _ in range(slots)], make.device
        ),
        "slots": make.ints(chance.sample(range(slots), len(lengths))),
        "positions": positions,
        "indices": indices,
        "max_drafts": max_drafts,
        "starts": make.ints([0, *accumulate(lengths)]),
        "token_ids": tokens(2 * rows),
        "draft_logits": peaked(slots, max_drafts),
        "bitmask": as_bits(flags(3, 0.7)),
        "mask_rows": make.ints([chance.choice([-1, -1, 0, 2]) for _ in range(rows)]),
        "counts": counts,
        "seen": as_bits((counts > 0) | flags(slots, 0.01)),
        "prompt_bits": as_bits(flags(slots, 0.3)),
        "allowed": tokens(slots, 6),
        "bias_ids": make.ints(bias_ids),
        "bias": make.ids(9, slots, min(size, 5), low=-8).contiguous() / 4,
        "stops": tokens(slots, 3),
        "word_tokens": tokens(slots, 9),
        "word_starts": make.ints([[0, 2, 3, 5, 8, 1]] * slots),
        "history": tokens(slots, 12),
        "processed": torch.zeros(rows, size, device=make.device),
    }


def sampling_ops(make, tokens):
    step = mixed_step(make, [n for n in (tokens - 1, min(tokens, 1)) if n > 0], 1000, 7)
    shared = {name: step[name] for name in step if name not in ("logits", "processed")}
    of_offer, of_draw = split_arguments(shared | {"vocabulary": 1000})
    offers = make(3, tokens, 8, 2, dtype=torch.float32)
    offers[..., 1] = make.ints(range(7, 967, 40)).view(3, 1, 8)
    part = {"logits": step["logits"][:, 256:768], "first_token": 256, "count": 8}
    return {
        "sample": step,
        "offer_tokens": part | of_offer,
        "sample_offers": {"offers": offers} | of_draw,
    }
