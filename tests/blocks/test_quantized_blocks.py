"""Each path of the blocks gives, with quantized weights, what float64 does with their values."""

import pytest
import torch

from corex_ops import planner, reference, support
from model_patches import blocks, flags, paths
from model_patches.blocks.projection import project
from model_patches.dispatch import table
from tests.ops.quantized import FP8, INT4_FORMATS, moe_weights, several, weight
from tests.tensors import Maker, assert_close

pytestmark = pytest.mark.parametrize("form", [FP8, INT4_FORMATS[3]], ids=["fp8", "int4"])

DIRECT, GROUPED = "_USE_COREX_MOE_DIRECT_ROUTED", "_USE_COREX_BATCHED_GEMM"


@pytest.mark.parametrize(
    ("changes", "path"),
    [
        ({}, table.DIRECT_MOE),
        ({"_USE_IX_FUSED_MOE": False}, table.DIRECT_ROUTED),
        ({DIRECT: False}, table.GROUPED_GEMM),
        ({DIRECT: False, GROUPED: False, "_USE_NAIVE_BATCHED_MOE": True}, table.EVERY_EXPERT),
        ({DIRECT: False, GROUPED: False}, table.EXPERT_LOOP),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_experts(device, form, changes, path):
    vars(flags).update(changes, _COREX_STRICT=True)
    make = Maker(device, torch.float16)
    x, (given, exact) = make(3, 256), moe_weights(make, form, 256, 128, 6, 128)
    out, _ = blocks.moe_block(x, blocks.MoeWeights(*given[:3], 2, tuple(given[3])))
    assert_close(out, reference.fused_moe(x.double(), *exact, 2, True))
    assert f"{path.name} [{form.name}]" in {name for _, name in paths.taken}


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_mlp(device, form, tokens):
    make = Maker(device, torch.float16)
    given, exact = several([weight(make, form, 512, 128), weight(make, form, 128, 256)])
    x = make(tokens, 128)
    out, _ = blocks.mlp_block(x, blocks.MlpWeights(*given))
    assert_close(out, reference.linear(x.double(), exact[:1], gated=True) @ exact[1].T)
    has_tiles = planner.has_tensor_cores(device, x.dtype) or support.has_vector_kernels(device)
    many = table.TILED_GATED if has_tiles else table.LINEAR
    path = table.STREAMED_LINEAR if tokens == 1 else many
    assert paths.taken["gate and up", f"{path.name} [{form.name}]"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 16, 17])
def test_long_rows_are_never_dequantized(form, tokens):
    """27B's down projection, of which few tokens fit in a block's shared memory."""
    make = Maker("cuda", torch.bfloat16)
    if not planner.has_tensor_cores(torch.device("cuda"), torch.bfloat16):
        pytest.skip("only the portable kernels run here")
    x, (given, exact) = make(tokens, 17408), weight(make, form, 256, 17408)
    assert_close(project(x, [given])[0][0], x.double() @ exact.T)
    assert [name.startswith("corex.linear") for _, name in paths.taken] == [True]


@pytest.mark.gpu
def test_a_narrow_weight_does_not_have_its_neighbour_dequantized(form):
    make = Maker("cuda", torch.bfloat16)
    if not planner.has_tensor_cores(torch.device("cuda"), torch.bfloat16):
        pytest.skip("only the portable kernels run here")
    x, (given, exact), narrow = make(40, 256), weight(make, form, 256, 256), make.matrix(12, 256)
    wide, small = project(x, [given, narrow])[0]
    assert_close(wide, x.double() @ exact.T)
    assert_close(small, x.double() @ narrow.double().T)
    assert paths.taken["projections", f"{table.TILED_LINEAR.name} [{form.name}]"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_on", [True, False])
def test_inputs_are_rounded_only_with_the_flag(form, is_on):
    flags._USE_COREX_FP8_INPUTS = is_on
    make = Maker("cuda", torch.float16)
    x, (given, exact) = (
        make(513, 256),
        moe_weights(make, form, 256, 128, 6, 0),
    )
    out, _ = blocks.moe_block(x, blocks.MoeWeights(*given[:3], 2))
    expected = reference.fused_moe(x.double(), *exact, 2, True)
    rounds = is_on and form == FP8 and support.chip_of(x.device).code_arch >= 89
    error = (out - expected).norm() / expected.norm()
    assert 0.01 < error < 0.06 if rounds else error < 0.002
    path = table.FP8_MOE if rounds else table.GROUPED_MOE
    assert list(paths.taken) == [("MoE block", f"{path.name} [{form.name}]")]
