"""Quantized weights and many tokens, at sizes that take the grouped GEMM."""

from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference, support
from model_patches.blocks.projection import site_with
from model_patches.dispatch import table
from model_patches.dispatch.steps import explain
from tests.ops.cases import input_norm
from tests.ops.quantized import (
    FORMATS,
    FP8,
    FP8_LOW,
    FP8_ROWS,
    INT4,
    INT4_FORMATS,
    NVFP4,
    PLAIN,
    moe_weights,
    row_length,
    several,
    weight,
)
from tests.tensors import Maker, assert_all_same, assert_close, assert_same_bits, kernels_of

pytestmark = pytest.mark.gpu

HALVES = st.sampled_from([torch.bfloat16, torch.float16])
SIXTEENS = st.integers(1, 40).map(lambda n: 16 * n)


@pytest.fixture
def fp8_tensor_cores():
    if support.chip_of(torch.device("cuda")).code_arch < 89:
        pytest.skip("needs FP8 tensor cores")


def in_fp8(x):
    """Each row, rounded as `fp8_inputs` rounds it."""
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=2**-60)
    factor = torch.full_like(largest, 448) / largest
    return (x.float() * factor).to(torch.float8_e4m3fn).float().double() * largest / 448


@given(
    FORMATS,
    st.lists(st.integers(0, 3) | st.integers(0, 300), min_size=1, max_size=20),
    SIXTEENS,
    SIXTEENS,
    HALVES,
)
@example(FP8, list(range(1, 140, 7)), 272, 304, torch.bfloat16)
@example(INT4_FORMATS[1], list(range(1, 140, 7)), 288, 264, torch.float16)
@example(NVFP4, list(range(1, 140, 7)), 320, 264, torch.float16)
@example(NVFP4, [3, 0, 40, 9], 576, 392, torch.bfloat16)
@example(FP8_ROWS, list(range(1, 140, 7)), 272, 304, torch.bfloat16)
def test_grouped_linear(form, sizes, hidden, outputs, dtype):
    make, hidden = Maker("cuda", dtype), row_length(form, hidden)
    x, pair = make(sum(sizes) + 1, hidden), weight(make, form, len(sizes), outputs, hidden)
    groups = zip(x[:-1].split(sizes), pair.exact, strict=True)
    expected = torch.cat([rows.double() @ matrix.T for rows, matrix in groups])
    assert_close(corex_ops.grouped_linear(x, pair.given, make.ints(sizes))[:-1], expected)


@given(
    FORMATS,
    st.integers(17, 400),
    SIXTEENS,
    SIXTEENS,
    st.sampled_from([None, PLAIN, "same"]),
    st.booleans(),
    HALVES,
)
@example(FP8, 64, 2048, 4096, PLAIN, False, torch.bfloat16)
@example(NVFP4, 24, 8256, 16, "same", False, torch.bfloat16)
@example(NVFP4, 333, 1088, 48, PLAIN, True, torch.bfloat16)
@example(NVFP4, 17, 2048, 4096, None, False, torch.float16)
@example(FP8_ROWS, 64, 8192, 16, PLAIN, False, torch.float16)
def test_projections(form, tokens, hidden, extra, second, gated, dtype):
    make, hidden = Maker("cuda", dtype, "padded"), row_length(form, hidden)
    pairs = [weight(make, form, 4096 + extra << gated, hidden)]
    if second:
        pairs.append(weight(make, form if second == "same" else second, 64, hidden))
    x, weights = make(tokens, hidden), several(pairs)
    expected = reference.linear(x.double(), weights.exact, gated=gated)
    assert_close(corex_ops.linear(x, weights.given, gated=gated), expected, scale=1 + 3 * gated)


@given(
    FORMATS,
    st.integers(6, 600),
    st.tuples(SIXTEENS, SIXTEENS, st.just(0) | SIXTEENS),
    st.integers(1, 20),
    st.booleans(),
    HALVES,
)
@example(FP8, 16, (2048, 128, 128), 16, False, torch.bfloat16)
@example(FP8, 64, (1024, 256, 512), 16, True, torch.bfloat16)
@example(INT4, 16, (2048, 512, 512), 16, True, torch.bfloat16)
@example(NVFP4, 16, (2048, 512, 512), 16, False, torch.bfloat16)
@example(NVFP4, 500, (512, 64, 192), 8, False, torch.float16)
@example(FP8_ROWS, 300, (512, 144, 256), 8, False, torch.bfloat16)
@example(FP8_LOW, 64, (512, 64, 64), 8, True, torch.bfloat16)
def test_fused_moe(form, tokens, sizes, experts, has_plain_shared, dtype):
    make, (hidden, width, shared) = Maker("cuda", dtype), [row_length(form, n) for n in sizes]
    shared_form = PLAIN if has_plain_shared else form
    weights = moe_weights(make, form, hidden, width, experts, shared, shared_form)
    x, routing = make(tokens, hidden), (min(4, experts), True)
    expected = reference.fused_moe(x.double(), *weights.exact, *routing)
    assert_close(corex_ops.fused_moe(x, *weights.given, *routing), expected)


@pytest.mark.usefixtures("fp8_tensor_cores")
@pytest.mark.parametrize("form", [FP8, FP8_ROWS], ids=str)
@given(st.integers(17, 700), SIXTEENS, SIXTEENS, st.sampled_from([None, PLAIN, FP8]), HALVES)
@example(2100, 2048, 4096, PLAIN, torch.bfloat16)
@example(130, 9232, 16, None, torch.float16)
@example(33, 8192, 16, PLAIN, torch.bfloat16)
def test_projections_of_fp8_inputs(form, tokens, hidden, extra, second, dtype):
    make = Maker("cuda", dtype, "padded")
    x, sizes = make(tokens, hidden), 2.0 ** make.ids(6, tokens, 1, low=-6)
    x *= sizes
    x[0] = 0
    pairs = {FP8: [weight(make, form, 4096 + extra, hidden)], PLAIN: []}
    if second:
        pairs[second].append(weight(make, second, 64, hidden))
    inputs = {FP8: in_fp8(x), PLAIN: x.double()}
    expected = torch.cat([inputs[form] @ pair.exact.T for form in pairs for pair in pairs[form]], 1)
    out = corex_ops.linear(x, several(pairs[FP8] + pairs[PLAIN]).given, fp8_inputs=True)
    # Hopper's FP8 tensor cores keep about 14 bits of a sum, so fp16 does no better than bf16.
    assert_close(out.double() / sizes, expected / sizes, torch.bfloat16)


@pytest.mark.parametrize("hidden", [272, 2048, 5120, 5136])
@pytest.mark.parametrize("forms", [[FP8], [FP8_ROWS, PLAIN]], ids=["one", "two"])
def test_a_norm_that_rounds_has_the_bits_of_two_launches(hidden, forms, dtype):
    make = Maker("cuda", dtype, "padded")
    x, norm = make(70, hidden), input_norm(make, 70, hidden).values()
    weights = [weight(make, form, 256, hidden).given for form in forms]
    normed, total = corex_ops.add_rms_norm(x, *norm)
    apart = corex_ops.linear(normed, weights, fp8_inputs=True), total
    assert_all_same(corex_ops.norm_linear(x, *norm, weights, fp8_inputs=True), apart)


@pytest.mark.usefixtures("fp8_tensor_cores")
@given(
    st.integers(9, 900),
    st.tuples(SIXTEENS, SIXTEENS, st.just(0) | SIXTEENS),
    st.integers(1, 20),
    st.booleans(),
    HALVES,
)
@example(2000, (2048, 512, 512), 8, False, torch.bfloat16)
def test_fused_moe_of_fp8_inputs(tokens, sizes, experts, has_plain_shared, dtype):
    make, (hidden, width, shared) = Maker("cuda", dtype), [size + 112 for size in sizes]
    weights = moe_weights(
        make,
        FP8,
        hidden,
        width,
        experts,
        shared * bool(sizes[2]),
        PLAIN if has_plain_shared else FP8,
    )
    x, routing = make(tokens, hidden), (min(4, experts), True)
    expected = reference.fused_moe(x.double(), *weights.exact, *routing)
    out = corex_ops.fused_moe(x, *weights.given, *routing, fp8_inputs=True)
    # Rounding to FP8 is out by 2.7%, and a result goes through it three times.
    errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.12 and 0.005 < errors.mean() < 0.055
    assert_same_bits(corex_ops.fused_moe(x, *weights.given, *routing, fp8_inputs=True), out)


@pytest.mark.parametrize(("form", "fp8_inputs"), [(FP8, False), (FP8, True), (INT4, False)])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_bad_token_shows_and_leaves_its_neighbours_alone(form, fp8_inputs, poison):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(200, 256), [weight(make, form, 1024, 256).given]
    clean = corex_ops.linear(x, weights, fp8_inputs=fp8_inputs)
    x[0, 5] = poison
    out = corex_ops.linear(x, weights, fp8_inputs=fp8_inputs)
    assert not out[0].isfinite().any()
    assert_same_bits(out[1:], clean[1:])


@pytest.mark.overlapping
@pytest.mark.parametrize("form", [FP8, INT4, FP8_ROWS, NVFP4], ids=str)
@pytest.mark.parametrize("tokens", [1, 4, 40, 600])
def test_a_graph_gives_the_same_bits(form, tokens):
    make = Maker("cuda", torch.bfloat16)
    experts = moe_weights(make, form, 512, 256, 64, 256).given
    projection = [weight(make, form, 512, 512).given]
    options = {"static_weights": True, "fp8_inputs": tokens > 100}

    def three_layers(x, between=lambda: None):
        for _ in range(3):
            x = corex_ops.linear(x, projection, **options)
            between()
            x = corex_ops.fused_moe(x, *experts, 8, True, **options)
            between()
        return x

    x = make(tokens, 512)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = three_layers(x)
    for _ in range(10):
        x.copy_(make(tokens, 512, scale=3))
        graph.replay()
        assert_same_bits(out, three_layers(x, torch.cuda.synchronize))


@pytest.mark.profiled
@pytest.mark.parametrize("form", [FP8, INT4, FP8_ROWS, NVFP4], ids=str)
@pytest.mark.parametrize(
    ("tokens", "kernel"), [(2, "experts_down_kernel"), (17, "grouped_gemm_kernel")]
)
def test_the_tuned_kernels_run(form, tokens, kernel):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(tokens, 128), moe_weights(make, form, 128, 128, 8, 128).given
    assert kernel in kernels_of(lambda: corex_ops.fused_moe(x, *weights, 2, True))


@pytest.mark.profiled
@pytest.mark.parametrize("tokens", [1, 2, 4])
@pytest.mark.parametrize(("width", "shared"), [(64, 0), (128, 64)])
def test_experts_too_narrow_for_the_stream_are_grouped(tokens, width, shared):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(tokens, 256), moe_weights(make, INT4_FORMATS[2], 256, width, 16, shared)
    run = partial(corex_ops.fused_moe, x, *weights.given, 4, True)
    assert_close(run(), reference.fused_moe(x.double(), *weights.exact, 4, True))
    assert "grouped_gemm_kernel" in kernels_of(run)


@pytest.mark.profiled
@pytest.mark.parametrize(
    ("tokens", "outputs"), [(4, 8192), (5, 8192), (16, 2048), (17, 64), (64, 2048), (65, 2048)]
)
def test_projections_take_tiles_where_the_path_table_says(tokens, outputs):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(tokens, 2048), [weight(make, FP8, outputs, 2048).given]
    path, _ = explain("projections", site_with(x, weights))
    names = kernels_of(lambda: corex_ops.linear(x, weights, fp8_inputs=path is table.FP8_LINEAR))
    assert ("grouped_gemm_kernel" in names) == (path is not table.STREAMED_LINEAR)
    assert ("round_to_fp8_kernel" in names) == (path is table.FP8_LINEAR)
