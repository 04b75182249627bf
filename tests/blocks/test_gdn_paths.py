"""Which GDN prefill a site gets, and that every path writes the checkpoints asked of it."""

import pytest
import torch

from corex_ops.support import AbsentGpu
from model_patches import blocks, flags, paths
from model_patches.blocks import gdn
from model_patches.dispatch import table
from model_patches.dispatch.gdn import why_no_rings
from model_patches.dispatch.steps import explain
from model_patches.sites import gdn_site
from tests.ops.cases import gdn_arguments, ring_arguments
from tests.tensors import Maker, assert_close


@pytest.mark.parametrize(
    ("arch", "dtype", "sizes", "expected"),
    [
        (80, torch.bfloat16, (128, 128, 4), table.GDN_PREFILL),
        (120, torch.float16, (128, 128, 4), table.GDN_PREFILL),
        (90, torch.float32, (64, 128, 4), table.GDN_PREFILL),
        (90, torch.bfloat16, (128, 64, 4), table.ENGINE),
        (90, torch.bfloat16, (128, 128, 3), table.ENGINE),
        (75, torch.float16, (128, 128, 4), table.ENGINE),
    ],
)
def test_vllm_prefills_where_our_tensor_cores_cannot(arch, dtype, sizes, expected):
    site = gdn_site(AbsentGpu(arch), dtype, 2048, *sizes)
    assert explain("GDN prefill", site)[0] == expected
    flags._USE_COREX_GDN_CHUNK_RECURRENT = False
    without = table.ENGINE if site.engine_has_kernel else table.TORCH
    assert explain("GDN prefill", site)[0] == without


def test_a_flag_turned_off_after_load_loses_no_checkpoint(device):
    results = []
    for flags._USE_COREX_GDN_GATED_NORM in (True, False):
        make = Maker(device, torch.float32)
        qkv, gate, b, a, *parameters, conv, recurrent = gdn_arguments(make, 70, 2, 1, 1).values()
        batch = make.ints([0]), make.ints([0, 70]), None, -1, make.ints([64]), make.ints([1])
        out, weights = torch.empty_like(gate), blocks.GdnWeights(None, None, *parameters, None)
        state = blocks.GdnState(conv, recurrent, *batch)
        gdn.prefill_into(out, gdn.GdnInputs(qkv, gate, b, a), weights, state)
        assert torch.equal(conv[1], qkv[61:64].T)
        results.append((out, recurrent))
    assert paths.taken["GDN prefill", "torch"] == 1
    for ours, in_torch in zip(*results, strict=True):
        assert_close(ours, in_torch, scale=4)


@pytest.mark.parametrize(
    ("arch", "dtype", "size", "cause"),
    [
        (80, torch.bfloat16, 128, None),
        (90, torch.float32, 128, None),
        (90, torch.float32, 64, "heads of 128"),
        (75, torch.float16, 128, "no tuned kernel"),
    ],
)
def test_a_gpu_keeps_rings_only_with_their_tuned_kernel(arch, dtype, size, cause):
    reason = why_no_rings(gdn_site(AbsentGpu(arch), dtype, 2048, size, size, 4))
    assert cause in reason if cause else reason is None


@pytest.mark.parametrize("is_on", [True, False], ids=["kernels", "torch"])
def test_a_prompt_after_decodes_finds_their_rings(device, is_on):
    flags._USE_COREX_GDN_REPLAY, results = is_on, []
    for has_ring in True, False:
        make = Maker(device, torch.float32)
        *_, conv, a_log, dt_bias, norm, eps, history, state = gdn_arguments(make, 0, 2).values()
        projections = make.matrix(len(conv) + 512, 32), make.matrix(8, 32)
        weights = blocks.GdnWeights(
            *projections, conv, a_log, dt_bias, norm, eps, make.matrix(32, 512)
        )
        ring = blocks.GdnRing(**ring_arguments(make, state, 4))
        ring.counts.zero_()
        outs = []
        for tokens in [1] * 6 + [5, 1, 1, 2]:
            starts = make.ints([0, tokens]) if tokens > 1 else None
            batch = blocks.GdnState(history, state, make.ints([1]), starts)
            outs += blocks.gdn_block(
                make(tokens, 32), weights, batch, ring=ring if has_ring else None
            )
        results.append((torch.cat(outs), state))
    assert paths.taken["GDN rings", "corex.gdn_replay" if is_on else "torch"] == 8
    for with_ring, plain in zip(*results, strict=True):
        assert_close(with_ring, plain, scale=4)
