"""The weight stream's edges: rows that end within a chunk, passes, rounds and early fetches."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import _library, reference
from tests.ops.cases import input_norm
from tests.ops.quantized import FP8, INT4, INT4_FORMATS, PLAIN, moe_weights, weight
from tests.tensors import Maker, assert_close, assert_same_bits, kernels_of, laid_out

pytestmark = pytest.mark.gpu

each_form = pytest.mark.parametrize("form", [PLAIN, FP8, INT4], ids=str)
HALVES = st.sampled_from([torch.bfloat16, torch.float16])


@pytest.mark.parametrize("form", [PLAIN, FP8], ids=str)
@pytest.mark.parametrize("tokens", [3, 16])
@pytest.mark.parametrize("row_bytes", [64, 192, 1088])
def test_what_follows_half_a_line_is_ignored(form, tokens, row_bytes):
    """An earlier launch leaves NaN in shared memory, behind both the rows and the tokens."""
    make, hidden = Maker("cuda", torch.bfloat16), row_bytes // (2 if form == PLAIN else 1)
    x, pair = make(tokens, hidden), weight(make, form, 200, hidden)
    nans = torch.full((2048, 4096), -1, dtype=torch.int16, device="cuda").view(torch.bfloat16)
    assert corex_ops.linear(nans[:tokens], [nans]).isnan().all()
    assert_close(corex_ops.linear(x, [pair.given]), x.double() @ pair.exact.T)


@each_form
@given(st.integers(5, 17), st.integers(1, 9), st.integers(1, 40), st.booleans(), HALVES)
@example(16, 16, 33, True, torch.bfloat16)
@example(5, 3, 1, False, torch.float16)
def test_after_a_norm(form, tokens, groups, tiles, has_residual, dtype):
    make, hidden = Maker("cuda", dtype), 128 * groups
    x, pair = make(tokens, hidden), weight(make, form, 8 * tiles, hidden)
    residual, gain, eps = input_norm(make, tokens, hidden).values()
    residual = laid_out(residual, "padded") if has_residual else None
    out, total = corex_ops.norm_linear(x, residual, gain, eps, [pair.given], True)
    assert_same_bits(total, x + residual if has_residual else x)
    expected, _ = reference.norm_linear(total.double(), None, gain.double(), eps, [pair.exact])
    assert_close(out, expected)


@pytest.mark.parametrize("form", [PLAIN, FP8, *INT4_FORMATS], ids=str)
@given(st.integers(2, 8), st.integers(1, 150), st.integers(1, 700), st.booleans(), HALVES)
@example(4, 136, 640, False, torch.bfloat16)  # passes
@example(3, 8, 3000, True, torch.float16)  # rounds
@example(8, 72, 1500, False, torch.bfloat16)  # both
@example(2, 2, 8200, False, torch.bfloat16)  # a head
def test_any_shape(form, tokens, groups, tiles, gated, dtype):
    make, hidden = Maker("cuda", dtype), 128 * groups
    x, pair = make(tokens, hidden), weight(make, form, 8 * tiles, hidden)
    expected = reference.linear(x.double(), [pair.exact], gated=gated)
    assert_close(corex_ops.linear(x, [pair.given], None, True, gated), expected, scale=1 + gated)


@pytest.mark.profiled
@each_form
def test_a_verify_step_of_a_dense_model_needs_no_partial_sums(form):
    if _library.describe_chip(0)[0] < 80:
        pytest.skip("needs Ampere")
    make = Maker("cuda", torch.bfloat16)
    x, matrix = make(4, 17408), weight(make, form, 2048, 17408).given
    names = kernels_of(lambda: corex_ops.linear(x, [matrix]))
    assert "linear_kernel" in names and "sum_partials" not in names


@each_form
@pytest.mark.parametrize("tokens", [2, 9])
def test_warps_that_fill_their_queues_in_turn(form, tokens):
    """In the large launch warps have a second job, and in the small one most have none."""
    make = Maker("cuda", torch.bfloat16)
    for outputs, hidden in (2200, 8320), (8, 2688):
        x, pair = make(tokens, hidden), weight(make, form, outputs, hidden)
        early = corex_ops.linear(x, [pair.given], None, True)
        assert_close(early, x.double() @ pair.exact.T)
        assert_same_bits(early, corex_ops.linear(x, [pair.given]))


@pytest.mark.parametrize("tokens", [2, 4])
def test_a_projection_that_starts_before_the_last_has_ended(tokens):
    make = Maker("cuda", torch.bfloat16)
    x, norm = make(tokens, 2048), input_norm(make, tokens, 2048).values()
    wide, back = make.matrix(12_352, 2048), make.matrix(64, 12_352)

    def chain(static_weights):
        out, _ = corex_ops.norm_linear(x, *norm, [wide], static_weights)
        return corex_ops.linear(out, [back], None, static_weights)

    assert_same_bits(chain(True), chain(False))


@pytest.mark.parametrize("tokens", [1, 4, 9])
@pytest.mark.parametrize("shape", [(1, 8), (33, 512), (20_001, 2048)])
def test_fetching_the_next_weight_changes_no_bit(tokens, shape):
    make = Maker("cuda", torch.bfloat16)
    x, norm = make(tokens, 256), input_norm(make, tokens, 256).values()
    arguments = x, *norm, *moe_weights(make, PLAIN, 256, 64, 16, 64).given, 4, True, True
    out, _ = corex_ops.norm_fused_moe(*arguments, upcoming=make(*shape))
    assert_same_bits(out, corex_ops.norm_fused_moe(*arguments)[0])
