"""Weights that an op takes, but that lie in memory where its tuned kernels cannot read them."""

from dataclasses import replace

import pytest
import torch

from corex_ops import planner, support
from model_patches import blocks, flags, paths
from model_patches.blocks.projection import project
from model_patches.dispatch import table
from tests.ops import quantized
from tests.tensors import Maker

HIDDEN, WIDTH, EXPERTS = 128, 64, 8


@pytest.fixture(autouse=True)
def _tuned_kernels(device):
    if not (support.has_vector_kernels(device) or planner.has_tensor_cores(device, torch.bfloat16)):
        pytest.skip("only the portable kernels run here")


def transposed(weight):
    return weight.mT.contiguous().mT


def shifted(weight):
    return weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)


def padded(by):
    return lambda weight: torch.nn.functional.pad(weight, (0, by))[..., :-by]


def projection(x, make, lay_out):
    return project(x, [make(WIDTH, HIDDEN), lay_out(make(WIDTH, HIDDEN))])[0][1]


def mlp(x, make, lay_out):
    weights = blocks.MlpWeights(lay_out(make(2 * WIDTH, HIDDEN)), make(HIDDEN, WIDTH))
    return blocks.mlp_block(x, weights)[0]


def moe(x, make, lay_out):
    experts = make(EXPERTS, 2 * WIDTH, HIDDEN), lay_out(make(EXPERTS, HIDDEN, WIDTH))
    return blocks.moe_block(x, blocks.MoeWeights(make(EXPERTS, HIDDEN), *experts, 2))[0]


def run(block, device, tokens, lay_out):
    def make(*shape):
        return (torch.randn(shape) * shape[-1] ** -0.5).to(device, torch.bfloat16)

    torch.manual_seed(0)
    return block(make(tokens, HIDDEN) * HIDDEN**0.5, make, lay_out)


@pytest.mark.parametrize("tokens", [1, 4, 9])
@pytest.mark.parametrize("block", [projection, mlp, moe])
@pytest.mark.parametrize(
    ("lay_out", "on_cpu", "on_gpu"),
    [
        (transposed, "not contiguous", "not contiguous"),
        (shifted, None, "not aligned"),
        (padded(4), None, "not aligned"),
        (padded(8), None, None),
    ],
    ids=["transposed", "shifted", "padded by 4", "padded by 8"],
)
def test_one_warning_names_the_cause(device, warned, tokens, block, lay_out, on_cpu, on_gpu):
    flags._COREX_STRICT = True
    expected = run(block, device, tokens, lambda weight: weight)
    assert not warned
    for _ in range(2):
        out = run(block, device, tokens, lay_out)
    torch.testing.assert_close(out, expected, rtol=0.02, atol=0.01)
    cause = on_gpu if device.type == "cuda" else on_cpu
    if device.type == "cuda" and tokens > 4 and block is not moe:
        cause = None  # cuBLAS takes any layout.
        assert any(name == table.LINEAR.name for _, name in paths.taken) == (on_gpu is not None)
    assert len(warned) == (cause is not None)
    assert all("portable kernel" in warning and cause in warning for warning in warned)


@pytest.mark.parametrize(
    ("form", "rows", "part", "lay_out", "cause"),
    [
        (quantized.FP8, 256, "scales", transposed, "not contiguous"),
        (quantized.FP8, 256, "scales", shifted, None),
        (quantized.INT4, 256, "scales", shifted, "not aligned"),
        (quantized.Format("int4", has_zeros=True), 256, "zeros", transposed, "not contiguous"),
        (quantized.Format("int4", has_zeros=True), 256, "zeros", shifted, "not aligned"),
        (quantized.INT4, 252, "scales", torch.clone, "eights"),
        (quantized.INT4, 256, "scales", torch.clone, None),
    ],
)
def test_a_gpu_also_needs_scales_in_order(device, warned, form, rows, part, lay_out, cause):
    make = Maker(device, torch.bfloat16)
    x, (weight, exact) = make(3, 256), quantized.weight(make, form, rows, 256)
    (out,), _ = project(x, [replace(weight, **{part: lay_out(getattr(weight, part))})])
    torch.testing.assert_close(out.double(), x.double() @ exact.T, rtol=0.02, atol=0.01)
    expected = [cause] if cause and device.type == "cuda" else []
    assert len(warned) == len(expected) and all(map(str.__contains__, warned, expected))


def test_many_tokens_leave_a_gpus_portable_kernel_for_a_library_gemm(device):
    if device.type != "cuda":
        pytest.skip("a CPU's switch points depend on its instructions")
    make = Maker(device, torch.bfloat16)
    x, weight = make(32, 4096), make.matrix(2048, 4096)
    tiled, by_library = (project(x, [w])[0][0] for w in (weight, transposed(weight)))
    torch.testing.assert_close(tiled, by_library, rtol=0.02, atol=0.01)
    assert paths.taken["projections", table.TILED_LINEAR.name] == 1
    assert paths.taken["projections", table.LINEAR.name] == 1


def test_experts_do_not_answer_for_the_routers_layout(device, warned):
    flags._USE_COREX_LINEAR = False
    make = Maker(device, torch.bfloat16)
    experts = make.matrix(EXPERTS, 2 * WIDTH, HIDDEN), make.matrix(EXPERTS, HIDDEN, WIDTH)
    router = transposed(make.matrix(EXPERTS, HIDDEN))
    blocks.moe_block(make(2, HIDDEN), blocks.MoeWeights(router, *experts, 2))
    assert paths.taken["experts", table.DIRECT_ROUTED.name] == 1 and not warned


def test_a_library_gemm_takes_any_layout(device, warned):
    flags._USE_COREX_LINEAR = False
    run(projection, device, 4, transposed)
    assert paths.taken["projections", table.LINEAR.name] == 1 and not warned


def test_the_warning_is_given_under_torch_compile(device, warned):
    compiled = torch.compile(lambda x, w: project(x, [w])[0][0], backend="eager", fullgraph=True)
    x, weight = torch.randn(2, WIDTH, HIDDEN, device=device, dtype=torch.bfloat16)
    compiled(x[:2], weight)
    assert not warned
    compiled(x[:2], transposed(weight))
    assert len(warned) == 1
