import math

import pytest
import torch

from corex_ops.reference import paged_attention as module
from corex_ops.reference.paged_attention import paged_attention, write_kv

HEADS, KV_HEADS, DIM = 6, 2, 32
SCALE = DIM**-0.5


def dense_attention(query, key, value):
    """One head and query at a time, in fp64."""
    output = torch.empty(query.shape, dtype=torch.float64)
    for row in range(len(query)):
        seen = len(key) - len(query) + row + 1
        for head in range(HEADS):
            shared = head // (HEADS // KV_HEADS)
            scores = key[:seen, shared].double() @ query[row, head].double() * SCALE
            output[row, head] = scores.softmax(0) @ value[:seen, shared].double()
    return output.to(query.dtype)


def run(block_size, tables, lengths, counts, filler=0.0, dtype=torch.float32):
    """Our result and the dense one, with K and V as strided halves of one tensor."""
    torch.manual_seed(0)
    pool = torch.full((8, block_size, KV_HEADS, 2 * DIM), filler, dtype=dtype)
    caches = pool.transpose(1, 2).split(DIM, dim=-1)
    queries, expected = [], []
    for table, length, count in zip(tables, lengths, counts, strict=True):
        key, value = torch.randn(2, length, KV_HEADS, DIM).to(dtype)
        slots = [table[i // block_size] * block_size + i % block_size for i in range(length)]
        write_kv(key, value, *caches, torch.tensor(slots, dtype=torch.int64))
        queries.append(torch.randn(count, HEADS, DIM).to(dtype))
        expected.append(dense_attention(queries[-1], key, value))
    actual = paged_attention(
        torch.cat(queries),
        *caches,
        torch.tensor(tables, dtype=torch.int32),
        torch.tensor([0, *counts]).cumsum(0),
        torch.tensor(lengths),
        SCALE,
    )
    return actual, torch.cat(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [1, 5])
def test_odd_interleaved_pages(dtype, count):
    torch.testing.assert_close(*run(1056, [[3, 1]], [1057], [count], dtype=dtype))


@pytest.mark.parametrize("filler", [math.nan, math.inf, 3e38])
def test_pages_are_shared_with_gdn_state(filler):
    batch = (7, [[5, 2, 0], [1, 99, -1], [0, 0, 0], [6, 3, 4]], [9, 1, 0, 15], [1, 1, 0, 15])
    actual, expected = run(*batch, filler=filler)
    torch.testing.assert_close(actual, expected)
    assert torch.equal(actual, run(*batch)[0])


def test_a_long_prompt_is_attended_in_bounded_chunks(monkeypatch):
    sdpa, scores = module.F.scaled_dot_product_attention, []

    def counting(query, key, *args, **kwargs):
        scores.append(query[..., 0].numel() * key.shape[-2])
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(module, "_MAX_SCORES", 2000)
    monkeypatch.setattr(module.F, "scaled_dot_product_attention", counting)
    torch.testing.assert_close(*run(16, [[4, 2, 7]], [45], [38]))
    assert len(scores) > 1
    assert max(scores) <= 2000


def test_padding_slots_write_nothing():
    keys, values = torch.zeros(2, 2, 1, 4, 1)
    new = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
    write_kv(new, -new, keys, values, torch.tensor([-1, 5]))
    assert keys.flatten().tolist() == (-values).flatten().tolist() == [0, 0, 0, 0, 0, 2, 0, 0]


@pytest.mark.parametrize(("length", "message"), [(5, "do not fit"), (1, "cannot have 2 queries")])
def test_impossible_lengths_are_errors(length, message):
    cache, table = torch.zeros(1, 1, 4, 8), torch.tensor([[0]])
    with pytest.raises(ValueError, match=message):
        paged_attention(
            torch.zeros(2, 1, 8),
            cache,
            cache,
            table,
            torch.tensor([0, 2]),
            torch.tensor([length]),
            1,
        )
