"""The norm in place, and in two halves."""

import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.tensors import (
    DTYPES,
    LAYOUTS,
    Maker,
    assert_close,
    assert_same_bits,
    exact,
    exact_rms_norm,
)

TOKENS, SIZE = st.integers(1, 9), st.integers(1, 300) | st.sampled_from([128, 2048, 5000])


@given(TOKENS, SIZE, st.booleans(), st.booleans(), DTYPES, LAYOUTS)
@example(3, 5000, True, True, torch.bfloat16, "dense")
@example(3, 5000, True, False, torch.float16, "offset")
def test_rms_norm_into(device, tokens, size, in_place, adds, dtype, layout):
    make = Maker(device, dtype, layout)
    x, residual, weight = make(tokens, size), make(tokens, size), make(size)
    out, total = x if in_place else make(tokens, size), x + residual if adds else x.clone()
    corex_ops.rms_norm_into(out, x, residual if adds else None, weight, 1e-5)
    assert_close(out, exact_rms_norm(total, weight, 1e-5))
    if adds:
        assert_same_bits(residual, total)


@given(TOKENS, SIZE, DTYPES, LAYOUTS)
def test_widen_and_square(device, tokens, size, dtype, layout):
    x = Maker(device, dtype, layout)(tokens, size, scale=300)
    wide, squares = corex_ops.widen_and_square(x)
    assert_same_bits(wide, x.float())
    assert_same_bits(squares, x.float() * x.float())


@given(TOKENS, SIZE, st.sampled_from([0.0, 1.0]), st.booleans(), DTYPES, DTYPES, LAYOUTS)
def test_apply_inverse_rms(device, tokens, size, offset, gated, dtype, input_type, layout):
    make = Maker(device, dtype, layout)
    x, inverse = make(tokens, size, dtype=input_type), make(tokens, dtype=torch.float32)
    arguments = x, inverse, make(size), offset, make(tokens, size) if gated else None
    out = corex_ops.apply_inverse_rms(*arguments)
    assert out.dtype == dtype
    assert_close(out, reference.apply_inverse_rms(*exact(arguments)))
