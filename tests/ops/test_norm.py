import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.tensors import (
    DTYPES,
    LAYOUTS,
    Maker,
    assert_all_same,
    assert_close,
    assert_same_bits,
    exact,
    laid_out,
)


@given(st.integers(1, 9), st.integers(1, 700), st.booleans(), DTYPES, LAYOUTS)
@example(3, 5120, True, torch.bfloat16, "dense")
def test_add_rms_norm(device, tokens, hidden, has_residual, dtype, layout):
    make = Maker(device, dtype, layout)
    x, weight = make(tokens, hidden), make(hidden, scale=0.3)
    residual = make(tokens, hidden) if has_residual else None
    out, total = corex_ops.add_rms_norm(x, residual, weight, 1e-6)
    assert_same_bits(total, x + residual if has_residual else x)
    assert_close(out, reference.add_rms_norm(exact(total), None, exact(weight), 1e-6)[0])


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 300), DTYPES, DTYPES, LAYOUTS)
def test_gated_rms_norm(device, tokens, heads, size, dtype, x_dtype, layout):
    make = Maker(device, dtype, layout)
    x, gate, weight = (
        make(tokens, heads, size, dtype=x_dtype),
        make(tokens, heads, size),
        make(size),
    )
    out = corex_ops.gated_rms_norm(x, gate, weight, 1e-6)
    assert out.dtype == dtype
    assert_close(out, reference.gated_rms_norm(*exact([x, gate, weight]), 1e-6))


def test_every_half_precision_value_rounds_as_in_torch(device, dtype):
    """All bit patterns, added to a shuffle of themselves: subnormals, ties and overflow."""
    patterns = torch.arange(-(2**15), 2**15, device=device).to(torch.int16)
    x = patterns.view(torch.float16 if dtype == torch.float32 else dtype).to(dtype)[None]
    for other in (x.roll(1), x.roll(1029), x[:, torch.randperm(2**16)], torch.zeros_like(x)):
        _, total = corex_ops.add_rms_norm(x, other, x[0], 1e-6)
        torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [8, 1032, 2048, 2056, 5120, 5128])
@pytest.mark.parametrize("tokens", [3, 512, 513])
def test_aligned_rows_get_the_bits_of_any_others(dtype, hidden, tokens):
    make = Maker("cuda", dtype)
    x, residual, weight = make(tokens, hidden), make(tokens, hidden), make(hidden, scale=0.3)
    for added in residual, None:
        portable = corex_ops.add_rms_norm(laid_out(x, "offset"), added, weight, 1e-6)
        assert_all_same(corex_ops.add_rms_norm(x, added, weight, 1e-6), portable)
