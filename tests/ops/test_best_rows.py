"""`best_rows` against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.quantized import FP8, INT4, PLAIN, weight
from tests.tensors import Maker, assert_close


@pytest.mark.parametrize("form", [PLAIN, FP8, INT4], ids=str)
@given(st.integers(1, 7), st.integers(1, 40), st.integers(1, 300), st.integers(1, 30))
def test_against_float64(device, form, tokens, eights, groups, spare):
    make, count = Maker(device, torch.bfloat16), 8 * eights
    x, pair = make(tokens, 256), weight(make, form, count, 256)
    rough = make(tokens, groups, count // groups + spare).round()  # with ties
    rows, scores = corex_ops.best_rows(x, pair.given, rough)
    expected, best = reference.best_rows(x.double(), pair.exact, rough)
    assert rows.tolist() == expected.tolist()
    assert_close(scores, best, torch.float32)


def test_exact_estimates_give_the_argmax_and_nan_loses(device, ops):
    make = Maker(device, torch.float32)
    x, matrix = make(3, 64), make(96, 64)
    matrix[0], matrix[50] = torch.nan, matrix[(x[0] @ matrix[1:50].T).argmax() + 1]
    products = x @ matrix.T
    rows, _ = ops.best_rows(x, matrix, products.view(3, 12, 8).mT)
    assert rows.tolist() == products.nan_to_num(-torch.inf).argmax(1).tolist()


def test_a_row_without_an_estimate_is_refused():
    with pytest.raises(ValueError, match="weight has 9 rows, and rough 8 places"):
        corex_ops.best_rows(torch.ones(1, 4), torch.ones(9, 4), torch.ones(1, 2, 4))
