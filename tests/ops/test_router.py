"""The launches around the grouped GEMM, on both sides of each of their switch points."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference, support
from tests.ops.cases import input_norm, moe_weights
from tests.tensors import Maker, assert_all_same, assert_close, assert_same_bits, exact, kernels_of

BF16, FP16 = torch.bfloat16, torch.float16
HALVES = st.sampled_from([BF16, FP16])
TOKENS = [5, 16, 17, 33, 191, 192, 256, 257, 512, 513]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(
    ("hidden", "experts", "top_k", "dtype", "layout"),
    [
        (2048, 256, 8, BF16, "dense"),
        (2056, 248, 16, FP16, "padded"),
        (4096, 256, 10, BF16, "dense"),
        (512, 264, 10, BF16, "dense"),
        (4104, 40, 3, BF16, "dense"),
        (72, 24, 17, FP16, "padded"),
        (72, 21, 2, FP16, "dense"),
        (72, 301, 11, BF16, "dense"),
    ],
)
def test_the_block_at_each_switch(tokens, hidden, experts, top_k, dtype, layout):
    make = Maker("cuda", dtype, layout)
    x, norm = make(tokens, hidden), list(input_norm(make, tokens, hidden).values())
    rest = [*moe_weights(make, hidden, 32, experts, 32).values(), top_k, True]
    normed, total = corex_ops.add_rms_norm(x, *norm)
    out, fused_total = corex_ops.norm_fused_moe(x, *norm, *rest, True, make(999, hidden))
    assert_same_bits(fused_total, total)
    assert_close(out, reference.fused_moe(*exact([normed, *rest])))


@pytest.mark.gpu
@given(
    st.integers(5, 70) | st.integers(71, 3000),
    st.integers(1, 32).map(lambda n: 8 * n),
    st.integers(1, 16),
    st.sampled_from([0, 2**-60, 2**-3, 2**7]),
    st.booleans(),
    st.booleans(),
)
@example(16, 256, 8, 2**-3, True, False)
@example(16, 256, 16, 0, False, True)
@example(40, 256, 10, 2**-60, True, False)
@example(7, 8, 8, 2**7, True, True)
@example(8200, 256, 8, 2**-3, True, True)
@example(1100, 512, 10, 2**-3, True, False)
@example(25000, 256, 2, 2**7, False, False)
def test_ties_and_padding_as_in_the_reference(tokens, experts, top_k, step, renormalize, is_rank):
    """Logits are whole multiples of `step`, and so exact. The smallest step is lost in fp32."""
    make, top_k = Maker("cuda", BF16), min(top_k, experts)
    _, w13, w2, _ = moe_weights(make, 64, 16, experts, 0).values()
    x, router = make.ids(2, tokens, 64, low=-1).to(BF16), make.ids(2, experts, 64, low=-1) * 1.0
    x = torch.where(x == 0, 1, x)  # so that the norm changes nothing
    router[:, 8:], first = 0, experts // 4 if is_rank else 0
    router, own = (router * step).to(BF16), slice(first, experts - first)
    padding = torch.arange(tokens, device="cuda") % 4 == 2
    block = [router, w13[own], w2[own] * 4, [], top_k, renormalize]
    norm = None, torch.zeros_like(x[0]), 0.0
    out, _ = corex_ops.norm_fused_moe(x, *norm, *block, padding=padding, first_expert=first)

    weights, ids = reference.topk_softmax((x.double() @ router.double().T).float(), *block[-2:])
    ids = torch.where(padding[:, None], -1, reference.moe.own_ids(ids, first, len(block[1])))
    activated = reference.experts_up(*exact([x, block[1]]), ids)
    expected = reference.experts_down(activated, exact(block[2]), ids, exact(weights))
    assert_close(out, expected, scale=4 * float(weights.sum(dim=1).max()))
    assert not out[padding].any()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [7, 40, 600])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e38])
def test_a_wild_token_leaves_its_neighbours_alone(tokens, value):
    make = Maker("cuda", BF16)
    x, block = make(tokens, 64), [*moe_weights(make, 64, 16, 256, 16).values(), 8, True]
    clean = corex_ops.fused_moe(x, *block)
    x[0], x[1, ::9] = value, value
    assert_same_bits(corex_ops.fused_moe(x, *block)[2:], clean[2:])


@given(st.integers(1, 20), st.integers(1, 70) | st.integers(1, 700).map(lambda n: 8 * n), HALVES)
@example(16, 2048, BF16)
@example(5, 2056, FP16)
@example(9, 5128, BF16)
@example(600, 64, BF16)
def test_the_next_norm_has_the_bits_of_its_own_op(device, tokens, hidden, dtype):
    make = Maker(device, dtype)
    arguments = {"x": make(tokens, hidden), "top_k": 10, "renormalize": True}
    arguments |= input_norm(make, tokens, hidden) | moe_weights(make, hidden, 8, 16, 8)
    weight, apart = make(hidden, scale=0.2), corex_ops.norm_fused_moe(**arguments)
    joined = corex_ops.norm_fused_moe(**arguments, next_norm_weight=weight)
    assert_all_same(joined, corex_ops.add_rms_norm(*apart, weight, arguments["eps"]))


@pytest.mark.gpu
@pytest.mark.overlapping
@pytest.mark.parametrize("tokens", [16, 100, 1200])
def test_a_chain_of_blocks_in_a_graph(tokens):
    make = Maker("cuda", BF16)
    x, (_, weight, eps) = make(tokens, 2048), input_norm(make, tokens, 2048).values()
    block = *moe_weights(make, 2048, 16, 256, 16).values(), 8, True, True, make(4096, 2048)

    def chain(between=lambda: None):
        out, total = x, None
        for next_weight in weight, None, weight:
            arguments = out, total, weight, eps, *block
            out, total = corex_ops.norm_fused_moe(*arguments, next_norm_weight=next_weight)
            between()
        return corex_ops.add_rms_norm(out, total, weight, eps)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chain()
    for _ in range(10):
        x.copy_(make(tokens, 2048))
        graph.replay()
        assert_all_same(results, chain(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.profiled
@pytest.mark.parametrize("experts", [256, 264])
@pytest.mark.parametrize("tokens", [9, 16, 17])
def test_the_launches(tokens, experts):
    make = Maker("cuda", BF16)
    x, weight = make(tokens, 64), make(64)
    arguments = x, x, weight, 1e-6, *moe_weights(make, 64, 32, experts, 32).values(), 2, True
    names = kernels_of(lambda: corex_ops.norm_fused_moe(*arguments, next_norm_weight=weight))
    assert "grouped_gemm_kernel" in names and "sum_and_norm_kernel" in names
    chip, has_clusters = support.chip_of(x.device), "router_kernel" in names
    if chip.multiprocessors >= 132:  # A smaller Hopper may have no room for the clusters.
        assert has_clusters == (chip.code_arch == 90 and experts == 256)
    assert ("route_and_sort_kernel" in names) == (tokens > 16 or not has_clusters)
    assert ("::routing_kernel" in names) == (tokens > 16 and not has_clusters)


@pytest.mark.gpu
@pytest.mark.profiled
@pytest.mark.parametrize(("tokens", "hidden"), [(191, 64), (192, 64), (513, 64), (513, 2056)])
def test_the_launches_of_many_tokens(tokens, hidden):
    make = Maker("cuda", BF16)
    x, block = make(tokens, hidden), moe_weights(make, hidden, 32, 16, 32).values()
    chip, names = (
        support.chip_of(x.device),
        kernels_of(lambda: corex_ops.fused_moe(x, *block, 2, True)),
    )
    if chip.code_arch != 90 or chip.multiprocessors < 132:
        pytest.skip("needs a whole Hopper")
    assert ("wide_router_kernel" in names) == (tokens >= 192 and hidden <= 2048)
    assert ("sort_in_clusters_kernel" in names) == (tokens > 512)
