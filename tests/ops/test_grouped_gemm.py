"""Projections and MoE ops for many tokens, at sizes that take the tensor-core kernels on a GPU."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from model_patches.blocks.projection import site_with
from model_patches.dispatch import table
from model_patches.dispatch.steps import explain
from tests.ops.cases import input_norm, moe_weights
from tests.tensors import Maker, assert_close, assert_same_bits, exact, kernels_of

pytestmark = pytest.mark.gpu

HALVES = st.sampled_from([torch.bfloat16, torch.float16])
ALIGNED_LAYOUTS = st.sampled_from(["dense", "padded"])
EIGHTS = st.integers(1, 70).map(lambda n: 8 * n)
NAN = float("nan")


@given(
    st.lists(st.integers(0, 3) | st.integers(0, 400), min_size=1, max_size=40),
    st.integers(1, 3),
    EIGHTS,
    EIGHTS,
    HALVES,
    ALIGNED_LAYOUTS,
)
@example(list(range(1, 171)), 1, 72, 264, torch.bfloat16, "dense")
@example([0] * 1023 + [700], 1, 64, 8, torch.float16, "padded")
def test_grouped_linear(sizes, spare, hidden, outputs, dtype, layout):
    make, used = Maker("cuda", dtype, layout), sum(sizes)
    x, weight = make(used + spare, hidden), make.matrix(len(sizes), outputs, hidden)
    x[used:] = NAN
    groups = zip(x[:used].split(sizes), weight, strict=True)
    expected = torch.cat([rows.double() @ matrix.double().T for rows, matrix in groups])
    out = corex_ops.grouped_linear(x, weight, make.ints(sizes))
    assert_close(out[:used], expected)
    assert not out[used:].any()


@pytest.mark.parametrize("sizes", [[2, -1, 1], [2, 2, 1], [2**32 + 1, 1, 1], [2**63 - 1] * 3])
def test_bad_sizes_show(sizes):
    make = Maker("cuda", torch.bfloat16)
    out = corex_ops.grouped_linear(make(4, 64), make(3, 64, 64), make.ints(sizes, torch.int64))
    assert out.isnan().all()


@given(
    st.integers(5, 700),
    st.tuples(EIGHTS, EIGHTS, st.just(0) | EIGHTS),
    st.integers(1, 20) | st.just(264),
    st.integers(1, 10),
    HALVES,
    ALIGNED_LAYOUTS,
)
@example(64, (2048, 512, 512), 16, 8, torch.bfloat16, "dense")
@example(1100, (256, 128, 384), 512, 10, torch.float16, "dense")
def test_fused_moe(tokens, sizes, experts, top_k, dtype, layout):
    make, (hidden, width, shared_width) = Maker("cuda", dtype, layout), sizes
    x, norm = make(tokens, hidden), list(input_norm(make, tokens, hidden).values())
    weights = moe_weights(make, hidden, width, experts, shared_width)
    rest = [*weights.values(), min(top_k, experts), True]
    assert_close(corex_ops.fused_moe(x, *rest), reference.fused_moe(*exact([x, *rest])))
    normed, total = corex_ops.add_rms_norm(x, *norm)
    out, fused_total = corex_ops.norm_fused_moe(x, *norm, *rest)
    assert_same_bits(fused_total, total)
    assert_close(out, reference.fused_moe(*exact([normed, *rest])))


@given(
    st.integers(5, 16),
    st.sampled_from([8, 40, 264, 512]),
    st.integers(1, 34),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
@example(16, 512, 32, True, False, False)
@example(5, 264, 10, False, True, True)
def test_a_few_tokens_are_routed_and_sorted_as_many_are(
    tokens, experts, top_k, renormalize, is_rank, ties
):
    make = Maker("cuda", torch.bfloat16)
    router, w13, w2, shared = moe_weights(make, 64, 16, experts, 16).values()
    if ties:
        router[1::2] = router[::2]
    first = experts // 4 if is_rank else 0
    own = slice(first, experts - first)
    x, padding = make(17, 64), torch.arange(17, device="cuda") % 4 == 2
    rest = None, make(64, scale=0.2), 1e-6, router, w13[own], w2[own], shared, min(top_k, experts)
    options = {"renormalize": renormalize, "first_expert": first, "invariant": True}
    few, many = (
        corex_ops.norm_fused_moe(x[:n], *rest, padding=padding[:n], **options)[0]
        for n in (tokens, 17)
    )
    assert few.any()
    assert_same_bits(few, many[:tokens])


def test_long_groups_beside_short_ones():
    """On Hopper two blocks divide each group's rows, and a short group leaves one of them none."""
    make, sizes = Maker("cuda", torch.bfloat16), [1, 3000, 0, 16, 17, 321, 2000, 640]
    x, weight = make(sum(sizes), 136), make.matrix(len(sizes), 1032, 136)
    groups = zip(x.split(sizes), weight, strict=True)
    expected = torch.cat([rows.double() @ matrix.double().T for rows, matrix in groups])
    assert_close(corex_ops.grouped_linear(x, weight, make.ints(sizes)), expected)


@pytest.mark.parametrize(
    ("tokens", "top_k"),
    [(40, 4), (1100, 4), pytest.param(55_000, 6, marks=pytest.mark.large, id="portable_sort")],
)
def test_down_waits_for_up_whatever_the_scratch_held(tokens, top_k):
    make = Maker("cuda", torch.bfloat16)
    arguments = [make(tokens, 264), *moe_weights(make, 264, 392, 6, 136).values(), top_k, True]
    first = corex_ops.fused_moe(*arguments)
    assert_close(first, reference.fused_moe(*exact(arguments)))
    # This call gets the counters that the first has used up.
    assert_same_bits(corex_ops.fused_moe(*arguments), first)


@given(st.integers(5, 300), EIGHTS, EIGHTS, st.just(0) | EIGHTS, HALVES, ALIGNED_LAYOUTS)
@example(8, 2048, 4096, 64, torch.bfloat16, "dense")
@example(40, 72, 30_000, 8, torch.float16, "dense")
def test_wide_projections(tokens, hidden, extra, second, dtype, layout):
    make = Maker("cuda", dtype, layout)
    x = make(tokens, hidden)
    weights = [make.matrix(n, hidden) for n in (8192 + extra, second) if n]
    assert_close(corex_ops.linear(x, weights), reference.linear(*exact([x, weights])))


@pytest.mark.parametrize("top_k", [1, 8])
def test_skewed_routing(top_k):
    """Every token goes to the same experts, and the empty ones hold NaN."""
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(900, 256), moe_weights(make, 256, 128, 64, 128)
    chosen = torch.zeros(64, dtype=torch.bool, device="cuda")
    chosen[7 : 7 + 5 * top_k : 5] = True
    x[:, 0], weights["router"][:, 0] = 4, 5 * chosen
    weights["w13"][~chosen], weights["w2"][~chosen] = NAN, NAN
    arguments = [x, *weights.values(), top_k, True]
    assert_close(corex_ops.fused_moe(*arguments), reference.fused_moe(*exact(arguments)))


def test_a_token_of_nan_leaves_its_neighbours_alone():
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(200, 96), moe_weights(make, 96, 40, 8, 40)
    clean = corex_ops.fused_moe(x, **weights, top_k=2, renormalize=True)
    x[0] = NAN
    out = corex_ops.fused_moe(x, **weights, top_k=2, renormalize=True)
    assert out[0].isnan().all()
    assert_same_bits(out[1:], clean[1:])


@pytest.mark.large
def test_offsets_pass_two_to_the_31():
    make = Maker("cuda", torch.bfloat16)
    x, weight, sizes = make(4, 64), make.matrix(4, 64, 64), make.ints([1, 1, 0, 2])
    storage = torch.empty(3 * 2**30 + 2**20, dtype=torch.bfloat16, device="cuda")
    spread_x = storage.as_strided(x.shape, (2**30, 1)).copy_(x)
    spread_weight = storage.as_strided(weight.shape, (2**30, 64, 1), 2**16).copy_(weight)
    out = corex_ops.grouped_linear(spread_x, spread_weight, sizes)
    assert_same_bits(out, corex_ops.grouped_linear(x, weight, sizes))


@pytest.mark.overlapping
@pytest.mark.parametrize("tokens", [9, 40, 600])
def test_a_graph_follows_the_routing_and_gives_the_same_bits(tokens):
    make = Maker("cuda", torch.bfloat16)
    weights = moe_weights(make, 512, 256, 64, 256) | {"top_k": 8, "renormalize": True}

    def three_blocks(x, between=lambda: None):
        for _ in range(3):
            x = corex_ops.fused_moe(x, **weights, static_weights=True)
            between()
        return x

    x = make(tokens, 512)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = three_blocks(x)
    for _ in range(20):
        x.copy_(make(tokens, 512, scale=3))
        graph.replay()
        assert_same_bits(out, three_blocks(x, torch.cuda.synchronize))


@pytest.mark.profiled
@pytest.mark.parametrize("tokens", [9, 16, 17, 600])
def test_the_tuned_kernels_run(tokens):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(tokens, 64), moe_weights(make, 64, 32, 8, 32)
    names = kernels_of(lambda: corex_ops.fused_moe(x, **weights, top_k=2, renormalize=True))
    assert "grouped_gemm_kernel" in names and "run_tasks" not in names


@pytest.mark.profiled
@pytest.mark.parametrize(
    ("tokens", "outputs"), [(4, 8192), (9, 4096), (16, 8192), (17, 8192), (8, 65536), (9, 65536)]
)
def test_projections_take_tiles_where_the_path_table_says(tokens, outputs):
    make = Maker("cuda", torch.bfloat16)
    x, weight = make(tokens, 2048), make.matrix(outputs, 2048)
    is_tiled = "grouped_gemm_kernel" in kernels_of(lambda: corex_ops.linear(x, [weight]))
    path, _ = explain("projections", site_with(x, [weight]))
    assert is_tiled == (path is not table.STREAMED_LINEAR)
