"""The blocks against their torch paths in float64, since transformers needs a later torch."""

import pytest
import torch

from model_patches import blocks, flags, paths
from tests.ops.cases import gdn_arguments, moe_weights
from tests.tensors import Maker, assert_close, exact


def moe(make, tokens, cast):
    router, w13, w2, shared = cast(list(moe_weights(make, 96, 40, 16, 24).values()))
    weights = blocks.MoeWeights(router, w13, w2, 4, tuple(shared))
    return lambda x, norm: blocks.moe_block(x, weights, norm)


def gdn(make, tokens, cast):
    a = {k: cast(v) for k, v in gdn_arguments(make, 1, 1, key_size=32, value_size=32).items()}
    inputs = cast([make.matrix(384, 96), make.matrix(8, 96)])
    rest = a["conv_weight"], a["a_log"], a["dt_bias"], a["norm_weight"], 1e-6
    weights = blocks.GdnWeights(*inputs, *rest, cast(make.matrix(96, 128)))
    starts = make.ints([0, tokens]) if tokens > 1 else None
    state = blocks.GdnState(a["conv_state"], a["state"], starts=starts)
    return lambda x, norm: blocks.gdn_block(x, weights, state, norm)


def attention(make, tokens, cast):
    qkv, out, norms = cast([make.matrix(256, 96), make.matrix(96, 64), make(2, 32, scale=0.2)])
    weights = blocks.AttentionWeights(qkv, *norms, 1e-6, out, cast(make(99, 8, scale=0.5)))
    return lambda x, norm: blocks.attention_block(
        x, weights, torch.arange(tokens), lambda q, k, v: (q + k + v) / 2, norm
    )


@pytest.mark.parametrize("block", [moe, gdn, attention])
@pytest.mark.parametrize("tokens", [1, 4, 70])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_block(monkeypatch, block, tokens, dtype):
    def result(cast):
        make = Maker("cpu", dtype)
        x, residual, weight = cast([make(tokens, 96), make(tokens, 96), make(96, scale=0.2)])
        paths.taken.clear()
        return block(make, tokens, cast)(x, blocks.InputNorm(residual, weight, 1e-6))[0]

    monkeypatch.setattr(flags, "_COREX_STRICT", True)
    ours = result(lambda value: value)
    assert any(name.startswith("corex.") for _, name in paths.taken)
    monkeypatch.setattr(flags, "_USE_COREX", False)
    assert_close(ours, result(exact), scale=4)
