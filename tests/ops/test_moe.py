import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.cases import input_norm, moe_weights
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits, exact

ALIGNED = st.integers(1, 20).map(lambda n: 32 * n)
SIZE = st.integers(1, 90) | ALIGNED
IDS = st.sampled_from([torch.int32, torch.int64])
NAN, INF = float("nan"), float("inf")


@given(st.integers(1, 9), st.integers(1, 600), st.integers(1, 40), st.booleans(), DTYPES, LAYOUTS)
@example(2, 8000, 10, True, torch.bfloat16, "dense")
def test_topk_softmax(device, tokens, experts, top_k, renormalize, dtype, layout):
    """In half precision many logits tie, and the lowest id must win."""
    logits, top_k = Maker(device, dtype, layout)(tokens, experts), min(top_k, experts)
    weights, ids = corex_ops.topk_softmax(logits, top_k, renormalize)
    expected_weights, expected_ids = reference.topk_softmax(exact(logits), top_k, renormalize)
    assert_same_bits(ids, expected_ids)
    assert_close(weights, expected_weights, scale=0)


def test_graph_padding_holds_nan(device, dtype, ops):
    logits = Maker(device, dtype)(4, 256)
    logits[0], logits[1], logits[2, 77] = NAN, -INF, INF
    weights, ids = ops.topk_softmax(logits, 8, True)
    assert weights.isfinite().all()
    for row in ids.tolist():
        assert len(set(row)) == 8 and set(row) <= set(range(256))
    assert ids[2, 0] == 77
    alone_weights, alone_ids = ops.topk_softmax(logits[3:], 8, True)
    assert_same_bits(weights[3:], alone_weights)
    assert_same_bits(ids[3:], alone_ids)


def test_graph_padding_holds_nan_through_the_fused_block(device, dtype):
    make = Maker(device, dtype)
    x, weights = make(4, 64), moe_weights(make, 64, 32, 256, 32)
    clean = corex_ops.fused_moe(x, **weights, top_k=8, renormalize=True)
    x[0], x[1], x[2, 5] = NAN, -INF, INF
    out = corex_ops.fused_moe(x, **weights, top_k=8, renormalize=True)
    assert out[0].isnan().all()
    assert_same_bits(out[3:], clean[3:])


@given(
    st.integers(1, 35),
    SIZE,
    SIZE,
    st.integers(1, 9),
    st.integers(1, 20),
    st.booleans(),
    DTYPES,
    LAYOUTS,
    IDS,
)
@example(16, 2048, 512, 9, 8, True, torch.bfloat16, "dense", torch.int32)
@example(3, 96, 13, 2, 5, True, torch.float16, "dense", torch.int64)
def test_experts_up(device, tokens, hidden, width, experts, top_k, gated, dtype, layout, id_type):
    """The ids repeat within a token, and some are -1."""
    make = Maker(device, dtype, layout)
    x, w13 = make(tokens, hidden), make.matrix(experts, 2 * width, hidden)
    ids = make.ids(experts, tokens, top_k, low=-1, dtype=id_type)
    expected = reference.experts_up(*exact([x, w13]), ids, gated)
    assert_close(corex_ops.experts_up(x, w13, ids, gated), expected)


@given(st.integers(1, 35), SIZE, SIZE, st.integers(1, 9), st.integers(1, 20), DTYPES, LAYOUTS, IDS)
@example(16, 2048, 512, 9, 8, torch.bfloat16, "dense", torch.int32)
@example(5, 5001, 4736, 2, 8, torch.float16, "dense", torch.int64)
def test_experts_down(device, tokens, hidden, width, experts, top_k, dtype, layout, id_type):
    make = Maker(device, dtype, layout)
    activated, w2 = make(tokens, top_k, width), make.matrix(experts, hidden, width)
    ids = make.ids(experts, tokens, top_k, low=-1, dtype=id_type)
    weights = make(tokens, top_k, scale=top_k**-0.5 / 2)
    expected = reference.experts_down(*exact([activated, w2, ids, weights]))
    assert_close(corex_ops.experts_down(activated, w2, ids, weights), expected)


def test_experts_down_is_the_serial_sum_of_rounded_products(device, dtype):
    """Small whole numbers make every product exact, so only the promised roundings remain."""
    make = Maker(device, dtype)
    activated, w2 = make.ids(9, 3, 8, 512).to(dtype), make.ids(9, 5, 40, 512, low=-3).to(dtype)
    ids, weights = make.ids(5, 3, 8), make(3, 8, scale=0.1, dtype=torch.float32)
    products = torch.einsum("tki,tkhi->tkh", exact(activated), exact(w2)[ids.long()]).to(dtype)
    expected = reference.reduce_experts(products, weights)
    assert_same_bits(corex_ops.experts_down(activated, w2, ids, weights), expected)


def test_id_minus_one_marks_padding(device, dtype, ops):
    make = Maker(device, dtype)
    x, w13, w2 = make(2, 64), make.matrix(8, 64, 64), make.matrix(8, 64, 32)
    ids = make.ints([[3, -1, 5, -1], [-1] * 4])
    weights = torch.where(ids >= 0, 0.5, NAN)
    unused = [0, 1, 2, 4, 6, 7]
    w13[unused], w2[unused] = NAN, NAN
    activated = ops.experts_up(x, w13, ids)
    assert not activated[ids < 0].any()
    activated[ids < 0] = NAN
    out = ops.experts_down(activated, w2, ids, weights)
    pair = make.ints([[3, 5]])
    expected = reference.experts_up(*exact([x[:1], w13]), pair)
    assert_close(out[:1], reference.experts_down(expected, exact(w2), pair, weights[:1, ::2]))
    assert not out[1].any()


@pytest.mark.gpu
def test_on_a_gpu_an_id_past_the_last_expert_gives_nan(dtype):
    make = Maker("cuda", dtype)
    ids = make.ints([[1, 2**32 + 1], [0, 1]], dtype=torch.int64)
    up = corex_ops.experts_up(make(2, 64), make.matrix(2, 32, 64), ids)
    assert up.isnan().all(-1).tolist() == [[False, True], [False, False]]
    down = corex_ops.experts_down(make(2, 2, 32), make.matrix(2, 64, 32), ids, make(2, 2))
    assert down[0].isnan().all() and down[1].isfinite().all()


def by_definition(terms, order, rounded):
    """One column of a reduction, in scalar steps."""
    if order == "tree_float" and len(terms) > 1:
        level = [sum(terms[i + 1 : i + 2], terms[i]) for i in range(0, len(terms), 2)]
        return by_definition(level, order, rounded)
    total = terms[0]
    for term in terms[1:]:
        total = rounded(total + term) if order == "serial_half" else total + term
    return rounded(total)


@pytest.mark.parametrize("order", ["serial_float", "tree_float", "serial_half", "unrounded"])
@given(st.integers(1, 3), st.integers(1, 23), st.integers(1, 70), DTYPES, DTYPES, LAYOUTS)
def test_reductions_are_exact(
    device, ops, order, tokens, top_k, hidden, dtype, weight_type, layout
):
    make = Maker(device, dtype, layout)
    outputs, weights = make(tokens, top_k, hidden, scale=9), make(tokens, top_k, dtype=weight_type)

    def rounded(value):
        return value.to(dtype).float()

    products = (outputs.float() * weights.float()[..., None]).cpu().unbind(1)
    terms = [product if order == "unrounded" else rounded(product) for product in products]
    expected = by_definition(terms, order, rounded).to(dtype)
    assert_same_bits(ops.reduce_experts(outputs, weights, order).cpu(), expected)


@given(
    st.integers(1, 5) | st.integers(6, 35),
    st.tuples(SIZE, SIZE, st.just(0) | SIZE) | st.tuples(ALIGNED, ALIGNED, ALIGNED),
    st.integers(1, 20) | st.sampled_from([8, 24, 264]),
    st.integers(1, 10),
    st.booleans(),
    DTYPES,
    LAYOUTS,
)
@example(1, (2048, 512, 512), 16, 8, True, torch.bfloat16, "dense")
@example(16, (2048, 128, 128), 40, 8, True, torch.float16, "dense")
@example(7, (64, 32, 1056), 512, 10, True, torch.bfloat16, "dense")
@example(3, (64, 32, 0), 2000, 10, True, torch.bfloat16, "dense")
@example(4, (250, 74, 53), 7, 3, True, torch.float32, "dense")
def test_fused_moe(device, tokens, sizes, experts, top_k, renormalize, dtype, layout):
    make, (hidden, width, shared_width) = Maker(device, dtype, layout), sizes
    x, norm = make(tokens, hidden), list(input_norm(make, tokens, hidden).values())
    weights = moe_weights(make, hidden, width, experts, shared_width)
    rest = [*weights.values(), min(top_k, experts), renormalize]
    assert_close(corex_ops.fused_moe(x, *rest), reference.fused_moe(*exact([x, *rest])))

    # The reference starts from the rounded norm, so that both choose the same experts.
    normed, total = corex_ops.add_rms_norm(x, *norm)
    out, fused_total = corex_ops.norm_fused_moe(x, *norm, *rest, upcoming=make(999, hidden))
    assert_same_bits(fused_total, total)
    assert_close(out, reference.fused_moe(*exact([normed, *rest])))


@given(
    st.integers(1, 5) | st.integers(6, 35),
    st.tuples(SIZE, SIZE) | st.tuples(ALIGNED, ALIGNED),
    st.integers(4, 20) | st.sampled_from([8, 24, 264]),
    st.integers(2, 4),
    DTYPES,
)
@example(1, (256, 64), 256, 8, torch.bfloat16)
@example(300, (256, 64), 16, 2, torch.float16)
def test_each_rank_adds_its_own_experts(device, tokens, sizes, experts, ranks, dtype):
    make = Maker(device, dtype)
    x, (router, w13, w2, _) = make(tokens, sizes[0]), moe_weights(make, *sizes, experts, 0).values()
    total = 0
    for own in torch.arange(experts).tensor_split(ranks):
        arguments, first = [x, router, w13[own], w2[own], [], 4, True], int(own[0])
        expected = reference.fused_moe(*exact(arguments), first_expert=first)
        assert_close(corex_ops.fused_moe(*arguments, first_expert=first), expected)
        total = total + expected
    assert_close(
        total, reference.fused_moe(*exact([x, router, w13, w2]), [], 4, True), torch.float32
    )


@pytest.mark.parametrize("first", [-1, 5])
def test_a_ranks_experts_are_among_the_routers(first):
    router, w13, w2, _ = moe_weights(Maker("cpu", torch.float32), 8, 8, 8, 0).values()
    with pytest.raises(ValueError, match=f"first_expert is {first} and w2 holds 4 experts"):
        corex_ops.fused_moe(router, router, w13[:4], w2[:4], [], 2, True, first_expert=first)


@pytest.mark.parametrize("tokens", [3, 20])
def test_padding_tokens_go_to_no_expert(device, dtype, tokens):
    make = Maker(device, dtype)
    arguments = {"x": make(tokens, 64), "top_k": 4, "renormalize": True}
    arguments |= input_norm(make, tokens, 64) | moe_weights(make, 64, 32, 16, 0)
    padding = (torch.arange(2 * tokens, device=device) % 3 == 2)[::2]
    out, _ = corex_ops.norm_fused_moe(**arguments, padding=padding)
    assert padding.any() and not out[padding].any()
    assert_same_bits(out[~padding], corex_ops.norm_fused_moe(**arguments)[0][~padding])


@pytest.mark.gpu
@pytest.mark.overlapping
@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_down_waits_for_ids_that_are_still_being_chosen(tokens):
    """Routing among many experts is slow, so the first look at the ids finds the last call's."""
    make = Maker("cuda", torch.bfloat16)
    activated, w2, logits = make(tokens, 8, 64), make.matrix(4000, 32, 64), make(tokens, 4000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights, ids = corex_ops.topk_softmax(logits, 8, True)
        out = corex_ops.experts_down(activated, w2, ids, weights, static_weights=True)
    for _ in range(10):
        logits.copy_(make(tokens, 4000))
        graph.replay()
        assert_same_bits(out, corex_ops.experts_down(activated, w2, ids, weights))
