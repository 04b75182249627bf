"""The tile kernels, which serve a single token from Hopper on, and the routing by one warp."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import _library, reference
from tests.ops.cases import input_norm
from tests.ops.quantized import (
    FP8,
    FP8_ROWS,
    INT4,
    INT4_FORMATS,
    NVFP4,
    PLAIN,
    from_fp8,
    moe_weights,
    several,
    weight,
)
from tests.tensors import Maker, assert_close, assert_same_bits, exact, kernels_of

pytestmark = pytest.mark.gpu

FORMS = [PLAIN, FP8, INT4, INT4_FORMATS[-1], FP8_ROWS, NVFP4]
HALVES = st.sampled_from([torch.bfloat16, torch.float16])
UNITS = st.integers(1, 40)
each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def columns(form, units):
    """Of a row of 64-byte units."""
    return units * {"plain": 32, "fp8": 64, "int4": 128, "nvfp4": 128}[form.name]


@each_form
@given(UNITS, st.integers(1, 300), st.booleans(), st.booleans(), HALVES)
@example(32, 1, True, False, torch.bfloat16)
@example(1, 299, False, False, torch.float16)
@example(48, 264, False, True, torch.bfloat16)
@example(127, 136, False, False, torch.bfloat16)
@example(36, 16, True, False, torch.bfloat16)
@example(300, 40, False, True, torch.float16)
def test_linear(form, units, outputs, is_mixed, gated, dtype):
    make, hidden = Maker("cuda", dtype), columns(form, units)
    outputs += -outputs % 8 if form.name in ("int4", "nvfp4") else 0
    forms = [form, PLAIN, form] if is_mixed else [form]
    weights = several([weight(make, each, outputs << gated, hidden) for each in forms])
    x, norm, bias = (
        make(1, hidden),
        input_norm(make, 1, hidden).values(),
        make(outputs * len(forms)),
    )
    expected = reference.linear(x.double(), weights.exact, bias.double(), gated=gated)
    assert_close(corex_ops.linear(x, weights.given, bias, gated=gated), expected)
    normed, total = corex_ops.add_rms_norm(x, *norm)
    out, fused_total = corex_ops.norm_linear(x, *norm, weights.given, True, gated)
    assert_close(out, reference.linear(normed.double(), weights.exact, gated=gated), scale=2)
    assert_same_bits(fused_total, total)


@pytest.mark.overlapping
@each_form
def test_tiles_that_come_in_pieces(form):
    """Behind a long kernel, each projection of a chain takes its weights a little at a time."""
    make = Maker("cuda", torch.bfloat16)
    long, chain = make.matrix(32768, 2048), [weight(make, form, 2048, 2048) for _ in range(3)]
    x, outs = make(1, 2048), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs.append(corex_ops.linear(x, [long], None, True)[:, :2048])
        outs.extend(corex_ops.linear(outs[-1], [each.given], None, True) for each in chain)
    graph.replay()
    for before, each, after in zip(outs, chain, outs[1:], strict=False):
        assert_close(after, before.double() @ each.exact.T)


@each_form
@given(
    st.tuples(st.integers(1, 17), st.integers(1, 9), st.integers(0, 9)),
    st.sampled_from([8, 24, 264]),
    st.integers(1, 17),
    st.booleans(),
    st.booleans(),
    HALVES,
)
@example((16, 4, 4), 16, 8, True, True, torch.bfloat16)
@example((3, 1, 9), 512, 15, False, True, torch.bfloat16)
@example((2, 32, 32), 16, 10, False, True, torch.float16)
def test_fused_moe(form, units, experts, top_k, has_plain_shared, renormalize, dtype):
    make, (hidden, width, shared) = Maker("cuda", dtype), [columns(form, n) for n in units]
    weights = moe_weights(
        make, form, hidden, width, experts, shared, PLAIN if has_plain_shared else form
    )
    x, routing = make(1, hidden), (min(top_k, experts), renormalize)
    expected = reference.fused_moe(x.double(), *weights.exact, *routing)
    assert_close(corex_ops.fused_moe(x, *weights.given, *routing), expected)


@each_form
@pytest.mark.parametrize("gated", [False, True])
def test_routes_to_no_expert(form, gated):
    make = Maker("cuda", torch.bfloat16)
    w13, w2 = weight(make, form, 3, 256, 128), weight(make, form, 3, 136, 256 >> gated)
    x, ids, scores = make(1, 128), make.ints([[2, -1, 0]]), make(1, 3, dtype=torch.float32)
    activated = corex_ops.experts_up(x, w13.given, ids, gated=gated)
    assert_close(activated, reference.experts_up(x.double(), w13.exact, ids, gated=gated), scale=2)
    expected = reference.experts_down(*exact([activated, w2.exact, ids, scores]))
    assert_close(corex_ops.experts_down(activated, w2.given, ids, scores), expected)
    ids[0, 1] = 3
    assert corex_ops.experts_up(x, w13.given, ids, gated=gated)[0, 1].isnan().all()
    assert corex_ops.experts_down(activated, w2.given, ids, scores).isnan().all()


def test_a_padding_token_goes_to_no_expert():
    make = Maker("cuda", torch.bfloat16)
    x, norm = make(1, 64), input_norm(make, 1, 64).values()
    weights, padding = moe_weights(make, PLAIN, 64, 32, 16, 0).given, make.ints([1], torch.bool)
    assert not corex_ops.norm_fused_moe(x, *norm, *weights, 4, True, padding=padding)[0].any()
    assert corex_ops.norm_fused_moe(x, *norm, *weights, 4, True, padding=~padding)[0].any()


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("size", [1e-25, 1e-6, 1e6, 1e25])
def test_fp8_meets_inputs_beyond_fp16(size, tokens):
    make = Maker("cuda", torch.bfloat16)
    usual = weight(make, FP8, 256, 512).given
    pair, x = from_fp8(usual.values, usual.scales / size), make(tokens, 512, scale=size)
    x[:, 64:128] = 0
    assert_close(corex_ops.linear(x, [pair.given]), x.double() @ pair.exact.T)


@pytest.mark.parametrize("tokens", [1, 3])
def test_fp8_keeps_a_small_input_beside_a_large_one(tokens):
    ones = torch.eye(64, device="cuda").to(torch.float8_e4m3fn)
    identity = from_fp8(ones, torch.ones(1, 1, device="cuda")).given
    x = (255 * 2.0 ** -(torch.arange(64, device="cuda") % 32)).repeat(tokens, 1).bfloat16()
    assert_same_bits(corex_ops.linear(x, [identity]), x)
    x[0, 5] = float("inf")
    assert (
        corex_ops.linear(x, [identity]).isfinite().any(1).tolist() == [False, True, True][:tokens]
    )


@pytest.mark.parametrize("experts", [8, 256, 512])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e-5, 3), (60, 0), (1, -1e4)])
def test_a_rough_ranking_is_never_trusted_wrongly(experts, scale, offset):
    """Close logits lose their order to the id bits, and far ones to the exponential."""
    logits = Maker("cuda", torch.float32)(500, experts, scale=scale) + offset
    spaced = logits.repeat_interleave(2, dim=1)[:, ::2]  # These take the portable kernel.
    for ours, portable in zip(
        *(corex_ops.topk_softmax(x, 8, True) for x in (logits, spaced)), strict=True
    ):
        assert_same_bits(ours, portable)


def test_tied_experts_are_the_same_for_both_projections():
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(1, 64), moe_weights(make, PLAIN, 64, 32, 16, 0).given
    weights[0][:] = weights[0][:4].repeat(4, 1)
    expected = reference.fused_moe(*exact([x, *weights]), 6, True)
    assert_close(corex_ops.fused_moe(x, *weights, 6, True), expected)


@pytest.mark.profiled
@each_form
def test_the_gemv_kernels_run_from_hopper_on(form):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(1, 2048), moe_weights(make, form, 2048, 256, 8, 512).given
    names = kernels_of(lambda: corex_ops.fused_moe(x, *weights, 8, True))
    for kernel in "linear", "experts_up", "experts_down":
        assert (f"{kernel}_gemv_kernel" in names) == (_library.describe_chip(0)[0] >= 90)


@pytest.mark.profiled
def test_weights_that_the_chip_cannot_hold_take_the_stream():
    make = Maker("cuda", torch.bfloat16)
    x, large = make(1, 2048), make.matrix(32768, 2048)
    assert "linear_kernel" in kernels_of(lambda: corex_ops.linear(x, [large]))
