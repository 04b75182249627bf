"""Weights that an op takes, but that lie in memory where its tuned kernels cannot read them."""

import pytest
import torch

from corex_ops import support
from model_patches import blocks, flags, paths
from model_patches.blocks.projection import project

HIDDEN, WIDTH, EXPERTS = 128, 64, 8


@pytest.fixture(autouse=True)
def _tuned_kernels(device):
    if not (support.has_vector_kernels(device) or support.has_tensor_cores(device, torch.bfloat16)):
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
    assert len(warned) == (cause is not None)
    assert all("portable kernel" in warning and cause in warning for warning in warned)


def test_a_library_gemm_takes_any_layout(device, warned):
    flags._USE_COREX_LINEAR = False
    run(projection, device, 4, transposed)
    assert paths.taken["projections", paths.LINEAR.name] == 1 and not warned


def test_the_warning_is_given_under_torch_compile(device, warned):
    compiled = torch.compile(lambda x, w: project(x, [w])[0][0], backend="eager", fullgraph=True)
    x, weight = torch.randn(2, WIDTH, HIDDEN, device=device, dtype=torch.bfloat16)
    compiled(x[:2], weight)
    assert not warned
    compiled(x[:2], transposed(weight))
    assert len(warned) == 1
