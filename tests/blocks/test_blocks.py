"""The blocks against transformers, on each path."""

import logging
from itertools import pairwise

import pytest
import torch

from model_patches import blocks, flags, paths
from model_patches.dispatch import table
from model_patches.log import FallbackError, logger
from tests.blocks.layers import Decoder, random_model
from tests.tensors import Maker, assert_same_bits

FEATURES = [name for name in flags.FLAGS if name.startswith("_USE_") and name != "_USE_COREX"]
# What must be off before a flag's path is the best one. The blocks leave the caches to the caller.
BEHIND = {
    "_USE_COREX_BATCHED_GEMM": ["_USE_COREX_MOE_DIRECT_ROUTED"],
    "_USE_COREX_MOE_INDEX_COMBINE": ["_USE_COREX_MOE_DIRECT_ROUTED"],
    "_USE_COREX_MOE_WEIGHT_GATHER": ["_USE_COREX_MOE_DIRECT_ROUTED", "_USE_COREX_BATCHED_GEMM"],
    "_USE_NAIVE_BATCHED_MOE": ["_USE_COREX_BATCHED_GEMM"],
    "_USE_COREX_GDN_BETA_DECAY": ["_USE_COREX_GDN_PACKED_DECODE"],
    "_USE_COREX_GDN_QK_MAP": ["_USE_COREX_GDN_PACKED_DECODE"],
}
ELSEWHERE = "PAGED", "KV", "FP8", "STEADY", "REPLAY", "SAMPLER", "DRAFT_HEAD", "GRAPHS"
OF_THE_BLOCKS = [name for name in FEATURES if not any(part in name for part in ELSEWHERE)]
EVERY_PATH = {(step, path.name): path for step, options in table.PATHS.items() for path in options}


def check_against_transformers(device, dtype=torch.float32, size="odd"):
    """A long piece, a short one, then single tokens, at positions that differ on each axis."""
    model, make = random_model(size, device, dtype), Maker(device, dtype)
    x, positions = make(25, model.config.hidden_size), make.ids(64, 3, 25, dtype=torch.int64)
    expected = model(inputs_embeds=x[None], position_ids=positions[:, None], use_cache=False)
    decoder = Decoder(model)
    pieces = [slice(*edges) for edges in pairwise([0, 20, 23, 24, 25])]
    actual = torch.cat([decoder(x[piece], positions[:, piece]) for piece in pieces])
    torch.testing.assert_close(actual, expected.last_hidden_state[0], atol=1e-4, rtol=0)


def flags_in_use():
    return {name for key in paths.taken for name in EVERY_PATH[key].flags}


@pytest.mark.parametrize("size", ["odd", "tiny"])
def test_with_the_default_flags(device, size):
    flags._COREX_STRICT = True
    check_against_transformers(device, size=size)
    assert {"corex.fused_moe", "corex.gdn_decode", "corex.linear"} <= {p for _, p in paths.taken}


@pytest.mark.parametrize("name", OF_THE_BLOCKS)
def test_turning_one_flag_off_has_an_effect_and_is_no_fallback(device, name, caplog):
    flags._COREX_STRICT = True
    setattr(flags, name, True)
    for better in BEHIND.get(name, []):
        setattr(flags, better, False)
    check_against_transformers(device)
    assert name in flags_in_use()
    paths.taken.clear()
    setattr(flags, name, False)
    check_against_transformers(device)
    assert name not in flags_in_use()
    assert not [record for record in caplog.records if record.name == "vllm.corex"]


def test_with_every_flag_off_no_op_of_ours_runs(device):
    for name in FEATURES:
        setattr(flags, name, False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_against_transformers(device)
    ran = {event.key for event in profile.key_averages()}
    assert "aten::linear" in ran
    assert not [name for name in ran if name.startswith("corex::")]


def test_float64_falls_back_and_says_so_once(device, caplog):
    logger.addHandler(caplog.handler)  # vLLM, once imported, keeps its records to itself
    try:
        check_against_transformers(device, torch.float64)
    finally:
        logger.removeHandler(caplog.handler)
    records = {id(r): r for r in caplog.records if r.name == "vllm.corex"}.values()
    messages = [record.getMessage() for record in records if record.levelno == logging.WARNING]
    assert len(messages) == len(set(messages))
    assert any("projections falls back to F.linear" in m and "float64" in m for m in messages)
    assert not flags_in_use()


def test_strict_mode_turns_a_fallback_into_an_error(device):
    flags._COREX_STRICT = True
    with pytest.raises(FallbackError, match=r"not torch\.float64"):
        check_against_transformers(device, torch.float64)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 16])
def test_overlapping_kernels_give_the_bits_of_serial_ones(tokens):
    """Full-width layers in a CUDA graph, where each kernel starts before the last has ended."""
    shape = {"num_hidden_layers": 3, "num_experts": 32, "vocab_size": 8}
    decoder = Decoder(random_model("35B-A3B", "cuda", torch.bfloat16, **shape), tokens)
    start, weight = Maker("cuda", torch.bfloat16)(tokens, 2048), decoder.model.norm.weight
    pools = [pool for _, state in decoder.mixers for pool in state[:2]]

    def step(static_weights):
        x, residual = start.clone(), None
        for (gdn, state), moe in zip(decoder.mixers, decoder.moes, strict=True):
            norm = blocks.InputNorm(residual, weight, 1e-6)
            x, residual = blocks.gdn_block(x, gdn, state, norm, static_weights=static_weights)
            norm = blocks.InputNorm(residual, weight, 1e-6)
            x, residual = blocks.moe_block(
                x, moe, norm, static_weights=static_weights, upcoming=gdn.in_qkvz
            )
        start.copy_(x + residual)

    def after_many(run):
        start.copy_(Maker("cuda", torch.bfloat16)(tokens, 2048))
        for pool in pools:
            pool.zero_()
        for _ in range(30):
            run()
        return [tensor.clone() for tensor in (start, *pools)]

    serial = after_many(lambda: step(False))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(True)
    assert serial[0].isfinite().all()
    for actual, expected in zip(after_many(graph.replay), serial, strict=True):
        assert_same_bits(actual, expected)
