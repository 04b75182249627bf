"""Tall tiles, pairs of blocks, clusters that share a tile, and stores through the outbox."""

import pytest
import torch

import corex_ops
from corex_ops import reference, support
from tests.ops.quantized import FP8, FP8_ROWS, INT4, NVFP4, PLAIN, Format, several, weight
from tests.ops.test_quantized_gemm import in_fp8
from tests.tensors import Maker, assert_close, assert_same_bits
from tests.tilings import TILINGS

pytestmark = pytest.mark.gpu

BF16, F16 = torch.bfloat16, torch.float16


def operands(form, shape, dtype):
    make = Maker("cuda", dtype, "padded")
    pairs = [weight(make, form, shape.outputs << shape.gated, shape.columns)]
    if shape.second:
        pairs.append(weight(make, PLAIN, shape.second, shape.columns))
    return make(shape.tokens, shape.columns), several(pairs)


@pytest.mark.parametrize("shape", TILINGS, ids=str)
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, BF16) for form in (PLAIN, FP8, INT4, Format("int4", 32), NVFP4)),
        *((form, F16) for form in (Format("int4", 64, True), NVFP4)),
    ],
    ids=str,
)
def test_inputs_as_they_are(form, dtype, shape):
    x, weights = operands(form, shape, dtype)
    out = corex_ops.linear(x, weights.given, gated=shape.gated)
    expected = reference.linear(x.double(), weights.exact, gated=shape.gated)
    assert_close(out, expected, scale=1 + 3 * shape.gated)
    assert_same_bits(corex_ops.linear(x, weights.given, gated=shape.gated), out)


@pytest.mark.parametrize("shape", TILINGS, ids=str)
@pytest.mark.parametrize("form", [FP8, FP8_ROWS], ids=str)
def test_fp8_inputs(form, shape):
    if support.chip_of(torch.device("cuda")).code_arch < 89:
        pytest.skip("needs FP8 tensor cores")
    x, weights = operands(form, shape, BF16)
    inputs = zip((in_fp8(x), x.double()), weights.exact, strict=False)
    expected = [reference.linear(rows, [exact], gated=shape.gated) for rows, exact in inputs]
    out = corex_ops.linear(x, weights.given, gated=shape.gated, fp8_inputs=True)
    assert_close(out, torch.cat(expected, 1), scale=1 + 3 * shape.gated)


@pytest.mark.parametrize("shape", [TILINGS[1], TILINGS[3]], ids=str)
@pytest.mark.parametrize("form", [INT4, NVFP4], ids=str)
def test_an_invariant_token_has_the_same_bits_in_any_tile(form, shape):
    x, weights = operands(form, shape, BF16)
    whole = corex_ops.linear(x, weights.given, gated=shape.gated, invariant=True)
    for tokens in 1, 40, 100:
        part = corex_ops.linear(x[:tokens], weights.given, gated=shape.gated, invariant=True)
        assert_same_bits(part, whole[:tokens])
