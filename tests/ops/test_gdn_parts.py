"""The three parts of the delta rule as ops, and the forms that its reference takes."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.ops.cases import conv_arguments, delta_rule_arguments, gdn_arguments
from tests.ops.test_gdn import LENGTHS, exact_copy, ragged_batch
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits, exact

FEW, SIZE = st.integers(1, 3), st.integers(1, 70) | st.just(128)


@given(st.integers(1, 9), SIZE, st.booleans(), DTYPES, LAYOUTS)
def test_gates(device, tokens, heads, round_beta, dtype, layout):
    make = Maker(device, dtype, layout)
    arguments = make(tokens, heads), make(tokens, heads, scale=9), make(heads), make(heads)
    beta, decay = corex_ops.gdn_gates(*arguments, round_beta)
    expected_beta, expected_decay = reference.gdn_gates(*exact(arguments))
    assert_close(decay, expected_decay)
    assert_close(beta, expected_beta, dtype if round_beta else None)
    if round_beta:
        assert_same_bits(beta, corex_ops.gdn_gates(*arguments)[0].to(dtype).float())


@given(FEW, FEW, FEW, SIZE, st.booleans(), DTYPES, LAYOUTS)
def test_qk_map(device, tokens, key_heads, repeats, size, normalize, dtype, layout):
    make = Maker(device, dtype, layout)
    both = make(tokens, key_heads, size), make(tokens, key_heads, size)
    options = key_heads * repeats, normalize
    assert_close(
        corex_ops.gdn_qk_map(*both, *options), reference.gdn_qk_map(*exact(both), *options)
    )


@given(LENGTHS, FEW, FEW, SIZE, st.integers(1, 20), DTYPES, DTYPES, LAYOUTS)
@example([70, 1, 130], 1, 2, 16, 5, torch.float32, torch.float32, "dense")
def test_recurrence(device, lengths, key_heads, repeats, size, rows, dtype, state_type, layout):
    make, tokens, heads = Maker(device, dtype, layout), sum(lengths) + 2, key_heads * repeats
    arguments = {
        "query": make.matrix(tokens, key_heads, size),
        "key": make(tokens, key_heads, size).clamp_(-1, 1).div_(size**0.5),
        "value": make(tokens, heads, rows),
        "beta": make(tokens, heads).sigmoid_(),
        "decay": make(tokens, heads).sigmoid_(),
        "state": make(6, heads, rows, size, dtype=state_type),
    } | ragged_batch(make, lengths)
    wide = exact_copy(arguments)
    assert_close(corex_ops.gdn_recurrence(**arguments), reference.gdn_recurrence(**wide))
    assert_close(arguments["state"], wide["state"])


@pytest.mark.parametrize("decay", [1.0, 0.0])
def test_a_repeated_key_keeps_the_chunked_form_exact(device, decay):
    """With beta = 1 each token overwrites the last one's value, and reads its own back."""
    key, value = (
        torch.eye(4, device=device)[0].expand(130, 1, 4),
        Maker(device, torch.float32)(130, 1, 3),
    )
    ones, state = value.new_ones(130, 1), value.new_zeros(1, 1, 3, 4)
    starts = torch.tensor([0, 130], device=device)
    out = reference.gdn_recurrence(key, key, value, ones, decay * ones, state, starts=starts)
    assert_close(out, value)


@given(LENGTHS, st.integers(1, 5))
@example([70, 3, 2], 4)
def test_the_reference_needs_no_offsets_on_the_host(device, lengths, taps):
    make = Maker(device, torch.float32)
    gdn = gdn_arguments(make, sum(lengths) + 2, 6, 1, 2, 12, 7, taps)
    gdn["qkv"][-2:] = float("nan")
    for name, pick in (("gdn_conv", conv_arguments), ("gdn_delta_rule", delta_rule_arguments)):
        arguments = pick(gdn) | ragged_batch(make, lengths)
        wide = exact_copy(arguments)
        with mock.patch("corex_ops.reference.sequences.may_read_values", return_value=False):
            expected = getattr(reference, name)(**wide)
        assert_close(getattr(corex_ops, name)(**arguments), expected)
        assert_close(arguments["state"], wide["state"])


@pytest.mark.gpu
def test_a_ragged_reference_runs_under_graph_capture():
    make = Maker("cuda", torch.float32)
    arguments = delta_rule_arguments(gdn_arguments(make, 9, 6)) | ragged_batch(make, [3, 2, 4])
    wide = exact_copy(arguments)
    expected = reference.gdn_delta_rule(**wide)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = reference.gdn_delta_rule(**arguments)
    graph.replay()
    assert_close(out, expected)
    assert_close(arguments["state"], wide["state"])
