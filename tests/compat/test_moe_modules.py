"""The MoE modules against their definitions, written out here."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from corex_ops import (
    corex_moe_direct_routed,
    corex_moe_exact_reduce,
    corex_moe_index_combine,
    corex_moe_topk_softmax,
    corex_moe_weight_gather,
)
from model_patches import blocks
from model_patches.dispatch import table
from model_patches.dispatch.steps import explain
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits

SIZE = st.integers(1, 70) | st.sampled_from([32, 128])
IDS = st.sampled_from([torch.int32, torch.int64])


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing(device, dtype, renormalize):
    logits = torch.tensor([[1.0, 3, 0, 3, 2]], device=device, dtype=dtype)
    weights, ids = corex_moe_topk_softmax.moe_topk_softmax(
        gating_output=logits, topk=3, renormalize=renormalize
    )
    assert (ids.tolist(), ids.dtype, weights.dtype) == ([[1, 3, 4]], torch.int32, torch.float32)
    expected = logits.double().softmax(1)[:, [1, 3, 4]]
    assert_close(weights, expected / expected.sum() if renormalize else expected)


def check_direct_routed(make, w13, w2, ids):
    """ids is (K,), or (T, K)."""
    x = make(len(ids) if ids.dim() == 2 else 1, w13.shape[2])
    weights = make(*ids.shape, dtype=torch.float32).sigmoid_() / ids.shape[-1]
    both = corex_moe_direct_routed.w13(input=x, w13=w13, expert_ids=ids)
    gate, up = both.chunk(2, dim=-1)
    activated = F.silu(gate) * up
    out = corex_moe_direct_routed.w2_reduce(activated, w2, expert_ids=ids, weights=weights)
    assert (both.shape, out.shape) == ((*ids.shape, w13.shape[1]), x.shape)

    expected = torch.zeros_like(out, dtype=torch.float64)
    for route, expert in enumerate(ids.flatten().tolist()):
        token = route // ids.shape[-1]
        assert_close(both.flatten(0, -2)[route], w13[expert].double() @ x[token].double())
        product = w2[expert].double() @ activated.flatten(0, -2)[route].double()
        expected[token] += weights.flatten()[route] * product
    assert_close(out, expected)


@given(st.sampled_from([(), (1,), (3,)]), st.integers(1, 10), SIZE, SIZE, DTYPES, LAYOUTS, IDS)
def test_direct_routed(device, tokens, top_k, hidden, width, dtype, layout, id_type):
    make = Maker(device, dtype, layout)
    w13, w2 = make.matrix(5, 2 * width, hidden), make.matrix(5, hidden, width)
    check_direct_routed(make, w13, w2, make.ids(5, *tokens, top_k, dtype=id_type))


@pytest.mark.large
@pytest.mark.parametrize(
    ("experts", "hidden", "width", "ids"),
    [
        (128, 3584, 4736, [127, 0, 64, 127, 64, 0, 0, 127]),
        (512, 4096, 1024, [511, 0, 256, 257, 1, 300, 510, 77, 128, 400]),
    ],
)
def test_the_largest_experts_run_on_the_direct_routed_kernel(device, experts, hidden, width, ids):
    make = Maker(device, torch.bfloat16)
    w13 = torch.empty(experts, 2 * width, hidden, dtype=make.dtype, device=device)
    w2 = torch.empty(experts, hidden, width, dtype=make.dtype, device=device)
    for weight in (w13, w2):
        values = make.matrix(*weight.shape[1:])
        for expert in set(ids):
            weight[expert] = values.roll(expert, dims=0)
    check_direct_routed(make, w13, w2, make.ints(ids))
    site = blocks.MoeWeights(make(experts, hidden), w13, w2, len(ids)).site(make(1, hidden), True)
    assert explain("experts", site) == (table.DIRECT_ROUTED, [])


def test_weight_gather(device, dtype):
    make = Maker(device, dtype, "padded")
    w13, w2, ids = make(5, 14, 24), make(5, 24, 7), make.ints([4, 0, 4], torch.int64)
    for copy, weight in zip(corex_moe_weight_gather.gather(w13, w2, ids), (w13, w2), strict=True):
        assert_same_bits(copy, weight[ids])


def pairwise_sum(terms):
    if len(terms) == 1:
        return terms[0]
    return pairwise_sum([sum(terms[i + 1 : i + 2], terms[i]) for i in range(0, len(terms), 2)])


@given(st.integers(1, 13), SIZE, DTYPES, st.booleans(), LAYOUTS)
def test_the_reductions_are_exact_to_the_bit(device, top_k, hidden, dtype, wide_weights, layout):
    make = Maker(device, dtype, layout)
    outputs = make(2, top_k, hidden)
    weights = make(2, top_k, dtype=torch.float32 if wide_weights else dtype)
    rounded = (outputs.float() * weights.float()[..., None]).to(dtype).unbind(1)
    wide = [term.float() for term in rounded]
    for name, expected in {
        "serial_float": sum(wide[1:], wide[0]).to(dtype),
        "tree_float": pairwise_sum(wide).to(dtype),
        "serial_half": sum(rounded[1:], rounded[0]),
    }.items():
        reduce = getattr(corex_moe_exact_reduce, name)
        assert_same_bits(reduce(outputs, weights), expected)
        assert_same_bits(reduce(expert_output=outputs[1], weights=weights[1]), expected[1:])


def test_compute_index(device):
    ids = torch.tensor([[2, 9, 0], [0, 2, -1]], device=device).T
    src_dst, dst_src, sizes = corex_moe_index_combine.moe_compute_index(ids, num_experts=4)
    assert src_dst.tolist() == [2, 0, -1, 3, 1, -1]
    assert dst_src.tolist() == [1, 4, 0, 3, -1, -1]
    assert sizes.tolist() == [2, 0, 2, 0]


@given(st.integers(0, 4), st.integers(1, 10), SIZE, DTYPES, LAYOUTS)
def test_combine_result_rounds_once(device, tokens, top_k, hidden, dtype, layout):
    make = Maker(device, dtype, layout)
    rows, weights = make(tokens * top_k, hidden), make(tokens, top_k, dtype=torch.float32)
    terms = (rows.float().view(tokens, top_k, hidden) * weights[..., None]).unbind(1)
    out = corex_moe_index_combine.moe_combine_result(rows, weights, N=tokens, topk=top_k)
    assert_same_bits(out, sum(terms[1:], terms[0]).to(dtype))
