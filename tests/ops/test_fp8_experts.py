"""Narrow experts in block FP8 that meet FP8 inputs: on Hopper, a kernel of their own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference, support
from tests.ops.cases import input_norm
from tests.ops.quantized import FP8, from_fp8, moe_weights
from tests.tensors import Maker, assert_all_same, assert_same_bits, kernels_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

BF16, FP16 = torch.bfloat16, torch.float16
WIDTHS = st.sampled_from([128, 256, 384, 512])
fused_moe = partial(corex_ops.fused_moe, fp8_inputs=True)
norm_fused_moe = partial(corex_ops.norm_fused_moe, fp8_inputs=True)


@pytest.fixture(scope="module")
def hopper():
    if not support.chip_of(torch.device("cuda")).has_wgmma:
        pytest.skip("needs Hopper's wgmma")


def in_fp8(x, group):
    groups = x.float().unflatten(-1, (-1, group))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=2**-60)
    rounded = (groups * (torch.full_like(largest, 448) / largest)).to(torch.float8_e4m3fn)
    return (rounded.float().double() * largest / 448).flatten(-2)


def with_rounded_inputs(x, router, w13, w2, shared, top_k, group):
    """In float64, but for x in groups of `group`, and the activations in groups of 128."""

    def expert(w13, w2):
        gate, up = (in_fp8(x, group) @ w13.mT).chunk(2, dim=-1)
        return in_fp8(F.silu(gate) * up, 128) @ w2.mT

    weights, ids = reference.topk_softmax(x.double() @ router.T, top_k, True)
    tokens = torch.arange(len(x), device=x.device)[:, None]
    out = (expert(w13, w2)[ids.long(), tokens] * weights[..., None]).sum(dim=1)
    if shared:
        out += expert(*shared[1:]) * torch.sigmoid(x.double() @ shared[0].T)
    return out


def errors_of(out, expected):
    return (out - expected).norm(dim=1) / expected.norm(dim=1)


def assert_follows(out, x, weights, top_k):
    """Eight bits are out by 0.5%, and sums of 14 bits round a few activations the other way."""
    errors = errors_of(out, with_rounded_inputs(x, *weights, top_k, x.shape[1]))
    assert errors.mean() < 0.025 and errors.max() < 0.06


@given(
    st.integers(9, 900),
    st.tuples(st.integers(1, 20).map(lambda n: 128 * n), WIDTHS, st.just(0) | WIDTHS),
    st.integers(1, 24),
    st.sampled_from([BF16, FP16]),
    st.sampled_from(["dense", "padded"]),
)
@example(2100, (2048, 512, 512), 8, BF16, "dense")
@example(193, (8064, 128, 384), 1, FP16, "padded")
@example(12, (128, 128, 0), 1, BF16, "dense")
@example(300, (256, 128, 256), 520, BF16, "dense")
def test_against_float64(tokens, sizes, experts, dtype, layout):
    make, (hidden, width, shared) = Maker("cuda", dtype, layout), sizes
    weights, top_k = moe_weights(make, FP8, hidden, width, experts, shared), min(4, experts)
    x = make(tokens, hidden)
    out = fused_moe(x, *weights.given, top_k, True)
    assert_follows(out, x, weights.exact, top_k)
    assert_same_bits(fused_moe(x, *weights.given, top_k, True), out)


@pytest.mark.parametrize(("outlier", "group"), [(1, 128), (50, 2048)])
def test_the_error_is_that_of_the_rounded_inputs(outlier, group):
    """A few inputs and outputs are larger than the rest by `outlier`. vLLM's groups of 128 hold
    each such input exactly, and our scale for a row does not."""
    make = Maker("cuda", BF16)
    given, exact = moe_weights(make, FP8, 2048, 512, 16, 0)
    x, values = make(600, 2048), given[2].values.float() / outlier
    x[:, 5::300] *= outlier
    values[:, 7::128] *= outlier
    given[2], exact[2] = from_fp8(values.to(torch.float8_e4m3fn), given[2].scales)
    expected = reference.fused_moe(x.double(), *exact, 4, True)
    theirs = errors_of(with_rounded_inputs(x, *exact, 4, group).to(BF16), expected)
    assert errors_of(fused_moe(x, *given, 4, True), expected).mean() < 1.1 * theirs.mean()


@pytest.mark.parametrize("tile", range(3))
def test_a_part_of_the_width_that_is_padding(tile):
    make = Maker("cuda", BF16)
    given, exact = moe_weights(make, FP8, 256, 384, 4, 0)
    given[1].scales[:, tile::3] = given[2].scales[..., tile] = 0
    exact[1:3] = [from_fp8(weight.values, weight.scales).exact for weight in given[1:3]]
    x = make(100, 256, scale=4)
    assert_follows(fused_moe(x, *given, 2, True), x, exact, 2)


@pytest.mark.parametrize("tokens", [100, 700])
@pytest.mark.parametrize("value", [0, float("nan"), float("inf")])
def test_an_odd_token_shows_and_leaves_its_neighbours_alone(tokens, value):
    make = Maker("cuda", BF16)
    x, block = make(tokens, 256), [*moe_weights(make, FP8, 256, 256, 8, 128).given, 2, True]
    clean = fused_moe(x, *block)
    x[0, slice(None) if value == 0 else 5] = value
    out = fused_moe(x, *block)
    assert not (out[0] if value == 0 else out[0].isfinite()).any()
    assert_same_bits(out[1:], clean[1:])


@pytest.mark.parametrize("tokens", [100, 700])
def test_the_parts_of_two_ranks_add_up_and_padding_is_skipped(tokens):
    make = Maker("cuda", BF16)
    (router, w13, w2, _), x = moe_weights(make, FP8, 256, 128, 16, 0).given, make(tokens, 256)
    padding = torch.arange(tokens, device="cuda") % 5 == 0

    def run(own, **options):
        norm = None, torch.zeros_like(x[0]), 1e-6
        return norm_fused_moe(x, *norm, router, w13[own], w2[own], [], 10, True, **options)[0]

    parts = [run(slice(i, i + 8), first_expert=i, padding=padding).double() for i in (0, 8)]
    assert not sum(parts)[padding].any()
    assert errors_of(sum(parts), run(slice(None)).double())[~padding].max() < 2**-7


@pytest.mark.parametrize("tokens", [40, 300, 600])
@pytest.mark.parametrize(("hidden", "dtype"), [(384, FP16), (2048, BF16), (2304, BF16)])
def test_both_norms_have_the_bits_of_their_own_op(tokens, hidden, dtype):
    make = Maker("cuda", dtype)
    x, norm = make(tokens, hidden), list(input_norm(make, tokens, hidden).values())
    block = *moe_weights(make, FP8, hidden, 128, 8, 128).given, 3, True
    normed, total = corex_ops.add_rms_norm(x, *norm)
    apart = corex_ops.add_rms_norm(fused_moe(normed, *block), total, *norm[1:])
    assert_all_same(norm_fused_moe(x, *norm, *block, next_norm_weight=norm[1]), apart)


@pytest.mark.profiled
@pytest.mark.parametrize(("width", "is_narrow"), [(512, True), (640, False), (144, False)])
def test_which_experts_take_it(width, is_narrow):
    make = Maker("cuda", BF16)
    x, weights = make(600, 256), moe_weights(make, FP8, 256, width, 8, 128).given
    names = kernels_of(lambda: fused_moe(x, *weights, 2, True))
    assert ("fp8_experts_kernel" in names) == is_narrow
    assert ("grouped_gemm_kernel" in names) != is_narrow
