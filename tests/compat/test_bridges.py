"""The bridges, but for their attention functions."""

import pytest
import torch
import torch.nn.functional as F

from corex_ops import ix_full_bridge, ix_unified_bridge, reference
from tests.tensors import Maker, assert_close, assert_same_bits, exact, exact_rms_norm

each_bridge = pytest.mark.parametrize("bridge", [ix_unified_bridge, ix_full_bridge])
each_layout = pytest.mark.parametrize("layout", ["dense", "padded", "transposed"])
each_shape = pytest.mark.parametrize("rows", [(), (0,), (3,), (2, 9)])


@each_layout
@each_shape
def test_silu_and_mul(device, dtype, layout, rows):
    make = Maker(device, dtype, layout)
    x, output = make(*rows, 26), make(*rows, 13)
    out = ix_unified_bridge.silu_and_mul(input=x)
    assert_close(out, F.silu(x[..., :13].double()) * x[..., 13:])
    ix_full_bridge.silu_and_mul(input=x, output=output)
    assert_same_bits(output, out)


@each_shape
@pytest.mark.parametrize("has_bias", [True, False])
def test_linear(device, dtype, rows, has_bias):
    make = Maker(device, dtype)
    arguments = make(*rows, 64), make.matrix(7, 64), make(7) if has_bias else None
    assert_close(ix_unified_bridge.linear(*arguments), F.linear(*exact(arguments)))


@each_bridge
@each_layout
@each_shape
def test_the_norms_write_in_place(device, dtype, bridge, layout, rows):
    make = Maker(device, dtype, layout)
    x, residual, output, weight = make(*rows, 40), make(*rows, 40), make(*rows, 40), make(40)
    bridge.rms_norm(output, x, weight, eps=1e-5)
    assert_close(output, exact_rms_norm(x, weight, 1e-5))
    total = x + residual
    bridge.fused_add_rms_norm(x, residual, weight, eps=1e-5)
    assert_same_bits(residual, total)
    assert_close(x, exact_rms_norm(total, weight, 1e-5))


@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_the_moe_in_steps_and_as_one_call(device, dtype, tokens):
    make, bridge = Maker(device, dtype), ix_unified_bridge
    x, logits = make(tokens, 64), make(tokens, 7)
    w13, w2 = make.matrix(7, 64, 64), make.matrix(7, 64, 32)
    weights, ids = bridge.moe_topk_softmax(logits, 3, True)
    activated = reference.experts_up(exact(x), exact(w13), ids)
    expected = reference.experts_down(activated, exact(w2), ids, weights)

    src_dst, dst_src, sizes, ends = bridge.moe_gen_idx(ids, 7)
    assert ends.dtype == torch.int32
    assert ends.tolist() == [(ids <= expert).sum().item() for expert in range(7)]
    rows = bridge.moe_expand_input(x, gather_index=dst_src, combine_idx=src_dst, topk=3)
    rows = bridge.silu_and_mul(bridge.moe_group_gemm(rows, w13, tokens_per_experts=sizes))
    rows = bridge.moe_group_gemm(rows, w2, sizes)[src_dst]
    out = bridge.moe_combine_result(rows, weights)
    assert_close(out, expected)
    assert_same_bits(bridge.moe_combine_result(rows.view(tokens, 3, 64), weights), out)
    assert_close(bridge.fused_moe_forward(x, logits, w13, w2, 3, 7, True), expected)


def test_a_skipped_route_expands_to_zeros_at_the_end(device):
    x = torch.tensor([[1.0], [2.0]], device=device)
    ids = torch.tensor([[1, -1], [0, 1]], device=device)
    src_dst, dst_src, _, _ = ix_unified_bridge.moe_gen_idx(ids, 2)
    rows = ix_unified_bridge.moe_expand_input(x, dst_src, src_dst, 2)
    assert rows.flatten().tolist() == [2, 1, 2, 0]
