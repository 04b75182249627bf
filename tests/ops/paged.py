"""Paged caches in each layout, and dense attention to hold them against."""

import math

import torch
from hypothesis import strategies as st

CACHE_LAYOUTS = st.sampled_from(["corex", "interleaved", "odd parts"])
# torch 2.1 has these types, but too few of their operations.
FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2] if torch.__version__ >= "2.4" else []
FP8_OR_NOT = st.sampled_from([None, *FP8_TYPES])


def corex_caches(key_cache, value_cache):
    """The CoreX tensors behind the views that `Pages` makes for that layout."""
    return key_cache.transpose(2, 3), value_cache.transpose(2, 3)


class Pages:
    """Caches that hold `filler` wherever `put` has stored no token."""

    def __init__(self, make, layout, blocks, heads, block_size, size, filler=math.nan, fp8=None):
        dtype = fp8 or make.dtype

        def filled(*shape):
            if filler != "noise":
                return torch.full(shape, filler, device=make.device).to(dtype)
            count = math.prod(shape) * dtype.itemsize
            noise = torch.randint(256, (count,), dtype=torch.uint8, device=make.device)
            return noise.view(dtype).view(shape)

        self.block_size = block_size
        if layout == "interleaved":
            pool = filled(blocks, block_size, heads, 2 * size)
            self.caches = pool.transpose(1, 2).split(size, dim=-1)
        else:
            x = math.gcd(size, 16 // dtype.itemsize if layout == "corex" else 60)
            self.caches = (
                filled(blocks, heads, size // x, block_size, x).transpose(2, 3),
                filled(blocks, heads, size, block_size).transpose(2, 3),
            )

    def slots(self, table, length):
        size = self.block_size
        return [table[t // size] * size + t % size for t in range(length)]

    def put(self, table, key, value):
        for cache, tokens in zip(self.caches, (key, value), strict=True):
            for block, piece in zip(table, tokens.split(self.block_size), strict=False):
                if len(piece):
                    page = cache[block, :, : len(piece)]
                    page.copy_(piece.transpose(0, 1).reshape(page.shape))


def dense_attention(query, key, value, scale, causal=True):
    """The output and the lse of one sequence, in float64. key, value: (L, Hkv, D)."""
    group = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(group, dim=1).transpose(0, 1) for x in (key, value))
    scores = query.double().transpose(0, 1) @ key.mT * scale
    if causal:
        count, length = scores.shape[1:]
        hidden = scores.new_ones(count, length).triu(length - count + 1).bool()
        scores = scores.masked_fill(hidden, -math.inf)
    return (scores.softmax(-1) @ value).transpose(0, 1), scores.logsumexp(-1).T


class Batch:
    """Sequences with `counts` queries, whose `lengths` cached tokens lie in shuffled blocks.

    With `fp8`, `cached` has the numbers that the bytes stand for.
    """

    def __init__(
        self,
        make,
        counts,
        lengths,
        layout="interleaved",
        kv_heads=2,
        group=3,
        block_size=7,
        size=32,
        filler=math.nan,
        tables=None,
        fp8=None,
    ):
        if tables is None:
            width = -(-max(lengths) // block_size) + 1
            shuffled = torch.randperm(
                len(lengths) * width, generator=torch.Generator().manual_seed(0)
            )
            tables = shuffled.view(len(lengths), width).tolist()
        blocks = max(map(max, tables)) + 1
        self.pages = Pages(make, layout, blocks, kv_heads, block_size, size, filler, fp8)
        self.fp8, self.scales = fp8, {}
        if fp8:
            key_scale = 0.03 + 0.02 * torch.arange(kv_heads, device=make.device)
            self.scales = {"key_scale": key_scale, "value_scale": key_scale.new_tensor(0.7)}
        self.cached = [(make(n, kv_heads, size), make(n, kv_heads, size)) for n in lengths]
        for table, tokens in zip(tables, self.cached, strict=True):
            self.pages.put(table, *self.stored(*tokens))
        self.cached = [self.rounded(*tokens) for tokens in self.cached]
        # Entries past a sequence's length are no blocks at all.
        self.tables = [
            [block if i * block_size < length else -(10**6) for i, block in enumerate(table)]
            for table, length in zip(tables, lengths, strict=True)
        ]
        self.counts = counts
        self.new = {name: make(sum(counts), kv_heads, size) for name in ("new_key", "new_value")}
        self.arguments = {
            "query": make(sum(counts), kv_heads * group, size),
            "key_cache": self.pages.caches[0],
            "value_cache": self.pages.caches[1],
            "block_table": make.ints(self.tables),
            "lengths": make.ints(lengths),
            "scale": size**-0.5,
            "starts": make.ints([0, *counts]).cumsum(0),
            **self.scales,
        }

    def stored(self, *tokens):
        if not self.fp8:
            return tokens
        pairs = zip(tokens, self.scales.values(), strict=True)
        return [(x.float() * (1 / scale).view(-1, 1)).to(self.fp8) for x, scale in pairs]

    def rounded(self, *tokens):
        if not self.fp8:
            return tokens
        pairs = zip(self.stored(*tokens), self.scales.values(), strict=True)
        return [x.double() * scale.view(-1, 1) for x, scale in pairs]

    def expected(self, causal=True, with_new=False):
        results = []
        pieces = (x.split(self.counts) for x in (self.arguments["query"], *self.new.values()))
        for (key, value), query, new_key, new_value in zip(self.cached, *pieces, strict=True):
            if with_new:
                key, value = torch.cat([key, new_key]), torch.cat([value, new_value])
            results.append(dense_attention(query, key, value, self.arguments["scale"], causal))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def cache_ops(make, tokens):
    """The cases of `every_op` for the ops over a cache, and for the rotary embedding."""
    blocks, size = tokens + 2, 64
    caches = {
        "key_cache": make(blocks, 2, size // 8, 4, 8).transpose(2, 3),
        "value_cache": make(blocks, 2, size, 4).transpose(2, 3),
    }
    heads = {"key": make(tokens, 2, size), "value": make(tokens, 2, size)}
    descending = make.ints(list(range(tokens, 0, -1)))
    transfer = {
        "layers": [make(2, blocks, 40), make(2, blocks, 40)],
        "blocks": descending,
        "staging": make(tokens, 2, 2, 40),
        "error_flag": make.ints([0]),
    }

    def layer():
        return {
            "query": make(tokens, 4, 128),
            "gate": make(tokens, 4, 128),
            "key": make(tokens, 2, 128),
            "value": make(tokens, 2, 128),
            "query_weight": make(128, scale=0.2),
            "key_weight": make(128, scale=0.2),
            "eps": 1e-6,
            "positions": make.ids(50, tokens, dtype=torch.int64),
            "cos_sin": make(50, 32, scale=0.7),
            "key_cache": make(blocks, 2, 4, 128),
            "value_cache": make(blocks, 2, 4, 128),
            "slots": descending * 4 + 2,
            "block_table": descending[:, None],
            "lengths": make.ints([3] * tokens),
            "scale": 128**-0.5,
        }

    one_prompt = {
        "slots": make.ints(list(range(tokens))),
        "block_table": make.ints([list(range(blocks))]),
        "lengths": make.ints([tokens]),
        "scale": 128**-0.5,
        "starts": make.ints([0, tokens]),
    }
    return {
        "paged_attention": {
            "query": make(tokens, 4, size),
            **caches,
            "block_table": make.ids(blocks, 2, 3),
            "lengths": make.ints([9, 5]),
            "scale": size**-0.5,
            "starts": make.ints([0, tokens // 2, tokens]),
            "new_key": heads["key"],
            "new_value": heads["value"],
        },
        "attention_decode": layer(),
        "attention_prefill": {"out": make(tokens, 4, 128)} | layer() | one_prompt,
        "write_kv": heads | caches | {"slots": descending * 3},
        "gather_kv": caches | {"blocks": descending} | heads,
        "pack_blocks": transfer,
        "scatter_blocks": dict(transfer),
        "rotary_embedding": {
            "query": make(tokens, 4, size),
            "key": heads["key"],
            "positions": make.ids(50, tokens, dtype=torch.int64),
            "cos_sin": make(50, 32),
        },
    }
