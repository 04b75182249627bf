import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.cases import input_norm
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits, exact

HIDDEN = st.integers(1, 300) | st.integers(1, 100).map(lambda n: 32 * n)
OUTPUTS = st.lists(st.integers(0, 70), min_size=1, max_size=4)


@given(st.integers(1, 35), HIDDEN, OUTPUTS, st.booleans(), DTYPES, LAYOUTS)
@example(16, 17408, [40], False, torch.bfloat16, "dense")
@example(1, 200_000, [3], False, torch.float16, "dense")
@example(3, 2048, [4099, 64], True, torch.bfloat16, "padded")
def test_linear(device, tokens, hidden, outputs, has_bias, dtype, layout):
    make = Maker(device, dtype, layout)
    x, weights = make(tokens, hidden), [make.matrix(n, hidden) for n in outputs]
    bias = make(sum(outputs)) if has_bias else None
    assert_close(corex_ops.linear(x, weights, bias), reference.linear(*exact([x, weights, bias])))


@given(st.integers(1, 6) | st.just(19), HIDDEN, OUTPUTS, st.booleans(), DTYPES, LAYOUTS)
@example(4, 5120, [2500, 9], True, torch.bfloat16, "dense")
@example(1, 32, [1], False, torch.float16, "dense")
def test_norm_linear(device, tokens, hidden, outputs, has_residual, dtype, layout):
    make = Maker(device, dtype, layout)
    x, weights = make(tokens, hidden), [make.matrix(n, hidden) for n in outputs]
    residual, weight, eps = input_norm(make, tokens, hidden).values()
    out, total = corex_ops.norm_linear(x, residual if has_residual else None, weight, eps, weights)
    assert_same_bits(total, x + residual if has_residual else x)
    assert_close(out, reference.norm_linear(*exact([total, None, weight, eps, weights]))[0])


@given(st.integers(1, 6) | st.just(19), HIDDEN, OUTPUTS, DTYPES, LAYOUTS)
@example(1, 5120, [1000], torch.bfloat16, "dense")
def test_gated_projections(device, tokens, hidden, outputs, dtype, layout):
    make = Maker(device, dtype, layout)
    x, weights = make(tokens, hidden), [make.matrix(2 * n, hidden) for n in outputs]
    norm = list(input_norm(make, tokens, hidden).values())
    out = corex_ops.linear(x, weights, gated=True)
    assert_close(out, reference.linear(*exact([x, weights]), gated=True))
    out, total = corex_ops.norm_linear(x, *norm, weights, gated=True)
    expected, _ = reference.norm_linear(*exact([total, None, *norm[1:], weights]), gated=True)
    assert_close(out, expected, scale=2)


def test_a_gated_weight_has_two_halves():
    with pytest.raises(ValueError, match=r"weights\[0\] has 7 rows; expected an even number"):
        corex_ops.linear(torch.ones(1, 4), [torch.ones(7, 4)], gated=True)


@pytest.mark.parametrize("name", ["sigmoid_gate", "silu_gate"])
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 300), DTYPES, LAYOUTS)
def test_gates(device, name, tokens, heads, size, dtype, layout):
    make = Maker(device, dtype, layout)
    x, gate = make(tokens, heads, size), make(tokens, heads, size, scale=40)
    assert_close(getattr(corex_ops, name)(x, gate), getattr(reference, name)(*exact([x, gate])))


def test_a_token_of_nan_leaves_its_neighbours_alone(device, dtype):
    make = Maker(device, dtype)
    x, weights = make(11, 288), [make.matrix(50, 288)]
    clean = corex_ops.linear(x, weights)
    x[2] = float("nan")
    out = corex_ops.linear(x, weights)
    assert out[2].isnan().all()
    assert_same_bits(out[3:], clean[3:])
    assert_same_bits(out[:2], clean[:2])
