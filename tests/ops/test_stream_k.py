"""Dense GEMMs at sizes whose tiles blocks share, or whose steps two warpgroups share."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import pack_int4, reference
from tests.ops.quantized import (
    FORMATS,
    FP8,
    FP8_ROWS,
    INT4,
    INT4_FORMATS,
    NVFP4,
    PLAIN,
    several,
    weight,
)
from tests.tensors import Maker, assert_close, assert_same_bits, kernels_of

pytestmark = pytest.mark.gpu

BF16, F16 = torch.bfloat16, torch.float16
TOKENS = st.sampled_from([17, 31, 32, 33, 48, 63, 64, 65, 97, 129]) | st.integers(17, 300)


def check(form, tokens, hidden, outputs, second, gated, dtype):
    make = Maker("cuda", dtype, "padded")
    pairs = [weight(make, form, outputs << gated, hidden)]
    if second:
        pairs.append(weight(make, form if second == "same" else second, 96, hidden))
    x, weights = make(tokens, hidden), several(pairs)
    out = corex_ops.linear(x, weights.given, static_weights=True, gated=gated)
    assert_close(out, reference.linear(x.double(), weights.exact, gated=gated), scale=1 + 3 * gated)
    return lambda: corex_ops.linear(x, weights.given, gated=gated), out


@given(
    st.just(PLAIN) | FORMATS,
    TOKENS,
    st.integers(1, 40).map(lambda n: 128 * n),
    st.integers(1, 160).map(lambda n: 16 * n),
    st.sampled_from([None, PLAIN, "same"]),
    st.booleans(),
    st.sampled_from([BF16, F16]),
)
@example(INT4_FORMATS[1], 40, 4128, 1040, PLAIN, False, F16)
@example(FP8, 100, 4112, 1040, "same", True, BF16)
def test_any_size(form, tokens, hidden, outputs, second, gated, dtype):
    again, out = check(form, tokens, hidden, outputs, second, gated, dtype)
    assert_same_bits(again(), out)


@pytest.mark.profiled
@pytest.mark.parametrize(
    "form", [PLAIN, FP8, INT4, INT4_FORMATS[0], INT4_FORMATS[5], FP8_ROWS, NVFP4], ids=str
)
@pytest.mark.parametrize("tokens", [9, 16, 24, 64])
def test_a_narrow_projection_is_shared(form, tokens):
    again, _ = check(form, tokens, 17408, 1280, None, False, BF16)
    assert "sum_partials_kernel" in kernels_of(again)


@pytest.mark.large
@pytest.mark.parametrize("form", [FP8, INT4, NVFP4], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 16, 50, 333])
@pytest.mark.parametrize(("outputs", "second", "gated"), [(16384, PLAIN, 0), (17408, None, 1)])
def test_the_wide_projections_of_27b(form, tokens, outputs, second, gated):
    check(form, tokens, 5120, outputs, second, bool(gated), BF16)


@pytest.mark.parametrize("tokens", [20, 40, 100])
@pytest.mark.parametrize("size", [2.0**-60, 2.0**-20, 1.0, 2.0**20])
def test_codes_without_zero_points_widen_as_those_with_them(tokens, size):
    make = Maker("cuda", BF16)
    x, codes, scales = make(tokens, 512), make.ids(16, 256, 512).byte(), make(256, 4) * size
    eights = torch.full_like(scales, 8, dtype=torch.uint8)
    outs = [corex_ops.linear(x, [pack_int4(codes, scales, zeros)]) for zeros in (None, eights)]
    assert_same_bits(*outs)


@pytest.mark.overlapping
@pytest.mark.parametrize("tokens", [5, 40])
def test_partial_sums_of_one_launch_do_not_reach_the_next(tokens):
    make = Maker("cuda", BF16)
    weights = [weight(make, form, 4096, 4096).given for form in (FP8, INT4, PLAIN)]

    def chain(x, between=lambda: None):
        for one in weights * 2:
            x = corex_ops.linear(x, [one], static_weights=True)
            between()
        return x

    x = make(tokens, 4096)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain(x)
    for _ in range(10):
        x.copy_(make(tokens, 4096))
        graph.replay()
        assert_same_bits(out, chain(x, torch.cuda.synchronize))
