"""The GDN and norm modules against transformers, which also keeps S as (B, Hv, Dk, Dv)."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as theirs

from corex_ops import (
    corex_attn_head_rms_norm,
    corex_gdn_beta_decay,
    corex_gdn_causal_conv,
    corex_gdn_chunk_recurrent,
    corex_gdn_gated_norm,
    corex_gdn_packed_decode,
    corex_gdn_qk_map,
)
from corex_ops.planner import why_gdn_is_unchunked
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits

FEW = st.integers(1, 3)
HEAD_SIZES = st.sampled_from([(128, 128), (24, 40), (33, 8), (1, 5)])
RULES = ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"]


def their_rule(query, key, value, g, beta, state, normalize):
    """Their own torch function, whichever faster ones are installed."""
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    return inspect.unwrap(theirs.torch_recurrent_gated_delta_rule)(
        *(x.float() for x in (query, key, value, g, beta)),
        initial_state=None if state is None else state.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
    )


def log_decay(a, a_log, dt_bias):
    return -a_log.double().exp() * F.softplus(a.double() + dt_bias.double())


@given(FEW, st.integers(1, 300), st.integers(2, 5), DTYPES, LAYOUTS)
def test_causal_conv(device, count, channels, taps, dtype, layout):
    make = Maker(device, dtype, layout)
    state = make(count, channels, taps - 1, dtype=torch.float32)
    hidden, weight = make(count, channels, 1), make.matrix(channels, taps)
    their_state = state.double()
    update = inspect.unwrap(theirs.causal_conv1d_update)
    expected = update(hidden.double(), their_state, weight.double(), activation="silu")
    assert_close(corex_gdn_causal_conv.causal_conv_update(state, hidden, weight), expected)
    assert_same_bits(state, their_state.float())


def test_beta_is_rounded_and_the_decay_is_no_logarithm(device, dtype):
    make = Maker(device, dtype)
    (b, a), a_log, dt_bias = make(3, 64).split(32, -1), make(32), make(32)
    beta, decay = out = corex_gdn_beta_decay.beta_decay(b, a, a_log, dt_bias)
    assert (out.shape, out.dtype) == ((2, 3, 32), torch.float32)
    assert_same_bits(beta, beta.to(dtype).float())
    assert_close(beta, b.double().sigmoid(), dtype, scale=0)
    assert_close(decay, log_decay(a, a_log, dt_bias).exp())


def test_qk_map_repeats_heads_and_does_not_normalise(device, dtype):
    make = Maker(device, dtype, "spaced")
    query, key, source = make(2, 2, 16), make(2, 2, 16), [0, 0, 0, 1, 1, 1]
    out = corex_gdn_qk_map.qk_map(query, key, value_heads=6)
    assert_same_bits(out, torch.stack([query[:, source].float() / 4, key[:, source].float()]))


@given(FEW, FEW, FEW, HEAD_SIZES, DTYPES, LAYOUTS)
@example(2, 2, 2, (128, 128), torch.float16, "dense")
def test_packed_decode(device, count, key_heads, repeats, sizes, dtype, layout):
    make, heads, keys = Maker(device, dtype, layout), key_heads * repeats, key_heads * sizes[0]
    qkv = make(count, 2 * keys + heads * sizes[1])
    state = make(count, heads, *sizes, dtype=torch.float32)
    b, a, a_log, dt_bias = make(count, heads), make(count, heads), make(heads) - 2, make(heads)
    query, key = qkv[:, None, : 2 * keys].unflatten(2, (2, key_heads, -1)).unbind(2)
    value = qkv[:, None, 2 * keys :].unflatten(2, (heads, -1))
    gates = log_decay(a, a_log, dt_bias)[:, None], b.double().sigmoid()[:, None]
    expected, expected_state = their_rule(query, key, value, *gates, state, True)
    out = corex_gdn_packed_decode.packed_decode(state, qkv, b, a, a_log, dt_bias)
    assert_close(out, expected[:, 0], torch.float32)
    assert_close(state, expected_state, torch.float32)


@pytest.mark.parametrize("name", RULES)
@given(FEW, st.integers(1, 9), FEW, HEAD_SIZES, st.booleans(), st.booleans(), DTYPES, LAYOUTS)
@example(3, 400, 2, (24, 40), True, True, torch.float32, "dense")
@example(2, 150, 2, (128, 128), True, True, torch.bfloat16, "dense")
@example(2, 70, 1, (128, 128), False, False, torch.float16, "dense")
def test_the_rule_over_sequences(
    device, name, count, tokens, repeats, sizes, has_state, normalize, dtype, layout
):
    make, shape = Maker(device, dtype, layout), (count, tokens, 2 * repeats)
    query, key = (make.matrix(count, tokens, 2, sizes[0]).clamp_(-1, 1) for _ in range(2))
    value, g, beta = make(*shape, sizes[1]), -make(*shape).abs() / 8, make(*shape).sigmoid_()
    state = make(count, shape[2], *sizes, dtype=torch.float32) if has_state else None
    before = state.clone() if has_state else None
    expected, expected_state = their_rule(query, key, value, g, beta, state, normalize)
    out, final = getattr(corex_gdn_chunk_recurrent, name)(
        query, key, value, g=g, beta=beta, initial_state=state, use_qk_l2norm_in_kernel=normalize
    )
    assert (out.dtype, final.dtype, final.is_contiguous()) == (dtype, torch.float32, True)
    assert_close(out, expected)
    # Tensor cores take their factors in the inputs' format.
    in_chunks = "chunk" in name and not why_gdn_is_unchunked(device, dtype, *sizes)
    assert_close(final, expected_state, dtype if in_chunks else torch.float32)
    if has_state:
        assert_same_bits(state, before)


@pytest.mark.parametrize(("count", "tokens"), [(0, 3), (2, 0)])
def test_no_tokens_leave_the_state_as_it_was(device, count, tokens):
    make = Maker(device, torch.float32)
    key, gate, state = make(count, tokens, 2, 4), make(count, tokens, 2), make(count, 2, 4, 4)
    out, final = corex_gdn_chunk_recurrent.torch_chunk_gated_delta_rule(
        key, key, key, gate, gate, 64, state
    )
    assert out.shape == key.shape
    assert_same_bits(final, state)


def test_the_gated_norm_uses_the_plain_weight(device, dtype):
    make = Maker(device, dtype, "offset")
    x, gate, weight = make(5, 24, dtype=torch.float32), make(5, 24), make(24)
    inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    out = corex_gdn_gated_norm.apply_inverse(x, gate, weight, inverse)
    assert out.dtype == dtype
    assert_close(out, F.rms_norm(x.double(), (24,), weight.double(), 1e-6) * F.silu(gate.double()))


def test_the_head_norm_uses_one_plus_the_weight(device, dtype):
    make = Maker(device, dtype, "offset")
    x, weight, norm = make(5, 24), make(24), theirs.Qwen3_5MoeRMSNorm(24, eps=1e-6)
    norm.weight.data = weight.float()
    wide, squares = corex_attn_head_rms_norm.prepare(x)
    out = corex_attn_head_rms_norm.apply_inverse(wide, weight, torch.rsqrt(squares.mean(1) + 1e-6))
    assert (wide.dtype, out.dtype) == (torch.float32, dtype)
    assert_close(out, norm(x.float()).detach())
