"""With `invariant=True` a token's bits depend neither on its batch nor on its sequence's cuts."""

from itertools import pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.cases import input_norm, moe_weights
from tests.ops.paged import Batch
from tests.ops.quantized import FORMATS, PLAIN, weight
from tests.ops.test_gdn_prefill import POOLS, in_float64, piece, prompt, with_own_pools
from tests.tensors import (
    DTYPES,
    ROUNDING,
    Maker,
    assert_all_same,
    assert_close,
    assert_same_bits,
    exact,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SIZE = st.integers(1, 90) | st.integers(1, 12).map(lambda n: 32 * n)
# One token, and batches on each side of every switch between kernels.
CUTS = [0, 1, 3, 7, 12, 18, 27, 44, 108, 330]


def in_pieces(run, tokens, cuts=CUTS):
    edges = [*(cut for cut in cuts if cut < tokens), tokens]
    return torch.cat([run(slice(first, end)) for first, end in pairwise(edges)])


@given(SIZE, st.lists(SIZE, min_size=1, max_size=3), st.booleans(), DTYPES)
@example(1024, [4096, 64], False, BF16)
@example(1056, [2048], True, FP16)
@example(2048, [256], False, BF16)
@example(64, [2049], False, BF16)
def test_projections(device, hidden, outputs, gated, dtype):
    make, tokens = Maker(device, dtype), 600 if device.type == "cuda" else 30
    x, weights = make(tokens, hidden), [make.matrix(n << gated, hidden) for n in outputs]
    residual, *norm = input_norm(make, tokens, hidden).values()

    def run(rows):
        arguments = x[rows], residual[rows], *norm, weights
        return corex_ops.norm_linear(*arguments, gated=gated, invariant=True)[0]

    whole, (normed, _) = run(slice(None)), corex_ops.add_rms_norm(x, residual, *norm)
    assert_same_bits(in_pieces(run, tokens), whole)
    assert_close(whole, reference.linear(*exact([normed, weights]), gated=gated))


@given(st.just(PLAIN) | FORMATS, st.integers(1, 70), st.integers(7, 26), DTYPES)
def test_each_order_of_a_cpus_tiles(form, rows, groups, dtype):
    """Rows of up to four panels, with tokens for the streams, by columns and in panels."""
    make, columns = Maker("cpu", dtype), 128 * groups - 5 * (form == PLAIN)
    x, matrix = make(60, columns), weight(make, form, rows, columns)

    def run(tokens):
        return corex_ops.linear(x[tokens], [matrix.given], invariant=True)

    assert_same_bits(in_pieces(run, 60), run(slice(None)))
    assert_close(run(slice(None)), x.double() @ matrix.exact.T)


@given(st.tuples(SIZE, SIZE, SIZE), st.sampled_from([(7, 3), (16, 4), (24, 1)]), DTYPES)
@example((1024, 256, 256), (32, 8), BF16)
@example((256, 64, 64), (256, 8), FP16)
@example((1024, 74, 64), (16, 4), BF16)
def test_the_moe_block(device, sizes, routing, dtype):
    (hidden, width, shared), (experts, top_k) = sizes, routing
    # Only the grouped GEMM changes its tiles beyond the cuts, and racecheck is slow on the others.
    is_grouped = dtype != FP32 and all(size % 8 == 0 for size in sizes)
    make, tokens = Maker(device, dtype), 20 if device.type == "cpu" else 3000 if is_grouped else 400
    x, (residual, *norm) = make(tokens, hidden), input_norm(make, tokens, hidden).values()
    block = *moe_weights(make, hidden, width, experts, shared).values(), top_k, True

    def run(rows):
        return corex_ops.norm_fused_moe(x[rows], residual[rows], *norm, *block, invariant=True)[0]

    whole, (normed, _) = run(slice(None)), corex_ops.add_rms_norm(x, residual, *norm)
    assert_same_bits(in_pieces(run, tokens), whole)
    assert_close(whole[:20], reference.fused_moe(*exact([normed[:20], *block])))


def stepwise(arguments):
    out = torch.empty_like(arguments["gate"])
    corex_ops.gdn_prefill(out, **arguments, invariant=True)
    return out


@pytest.mark.parametrize("state", [FP32, BF16])
@pytest.mark.parametrize("sizes", [(2, 4, 128, 128), (1, 3, 22, 38)], ids=["tuned", "odd"])
def test_gdn_however_a_prompt_is_cut(device, dtype, sizes, state):
    make = Maker(device, dtype)
    gdn = prompt(make, 150, *sizes, state=state)
    cut, truth = with_own_pools(gdn), in_float64(gdn)[0]
    checkpoint = {"checkpoint_offsets": make.ints([64]), "checkpoint_slots": make.ints([2])}
    whole = stepwise(gdn | checkpoint)
    assert (whole - truth).norm() < 2 * max(ROUNDING[dtype], ROUNDING[state]) * truth.norm()

    def run(rows):
        out = stepwise(piece(cut, rows.start, rows.stop))
        if rows.stop == 64:
            assert_all_same([cut[name][1] for name in POOLS], [gdn[name][2] for name in POOLS])
        return out

    assert_same_bits(in_pieces(run, 150, [0, 1, 2, 7, 64, 65, 149]), whole)
    assert_all_same(*([side[name][1] for name in POOLS] for side in (cut, gdn)))


def test_gdn_drafts_have_the_bits_of_a_prompt(device, dtype):
    make = Maker(device, dtype)
    gdn = prompt(make, 2)
    roomy = torch.cat([gdn["conv_state"], make(3, gdn["qkv"].shape[1], 1)], dim=2)
    drafts = {"conv_state": roomy, "slots": make.ints([[1, 2]]), "accepted": make.ints([1])}
    assert_same_bits(corex_ops.gdn_verify(**with_own_pools(gdn) | drafts), stepwise(gdn))


@pytest.mark.parametrize("sizes", [(2, 8, 48, 256), (1, 3, 7, 128), (1, 3, 7, 40)], ids=str)
def test_attention_however_a_prompt_is_cut(device, dtype, sizes):
    make, tokens = Maker(device, dtype), 1500 if device.type == "cuda" else 200
    batch = Batch(make, [5, tokens, 1], [90, tokens, 300], "interleaved", *sizes)
    arguments = batch.arguments | {"invariant": True}
    whole, _ = corex_ops.paged_attention(**arguments)
    assert_close(whole, batch.expected()[0])

    def run(rows):
        count = rows.stop - rows.start
        alone = {
            "query": arguments["query"][5:][rows],
            "block_table": arguments["block_table"][1:2],
            "lengths": make.ints([rows.stop]),
            "starts": None if count == 1 else make.ints([0, count]),
        }
        return corex_ops.paged_attention(**arguments | alone)[0]

    assert_same_bits(in_pieces(run, tokens, [*CUTS[:-1], tokens - 4, tokens - 1]), whole[5:-1])
    decodes = {"query": arguments["query"][[4, -2, -1]], "starts": None}
    assert_same_bits(corex_ops.paged_attention(**arguments | decodes)[0], whole[[4, -2, -1]])
