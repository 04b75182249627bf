"""A GDN layer's tensors either reach its tuned kernels, or one warning says why they do not."""

import pytest
import torch

from corex_ops import planner
from corex_ops.support import AbsentGpu
from model_patches import blocks, flags, paths
from model_patches.blocks import gdn
from model_patches.dispatch.table import Site
from tests.ops.cases import draft_arguments, gdn_arguments
from tests.ops.test_gdn_replay import RING, replay_arguments
from tests.tensors import Maker, assert_close, kernels_of, laid_out

KERNELS = {
    "decode": "decode_kernel",
    "fresh decodes": "steps_kernel",
    "drafts": "steps_kernel",
    "rings": "replay_kernel",
    "rings with drafts": "replay_kernel",
    "prefill": "scan_kernel",
}
RINGS = "rings", "rings with drafts"
INPUTS = "qkv", "gate", "b", "a", "conv_weight", "a_log", "dt_bias", "norm_weight"
INDICES = "slots", "starts", "accepted"


def arguments_of(step):
    make = Maker("cuda", torch.bfloat16)
    if not planner.has_tensor_cores(torch.device("cuda", 0), make.dtype):
        pytest.skip("needs tensor cores")
    if step in RINGS:
        return replay_arguments(make, 3, 16, None if step == "rings" else 4)
    if step == "drafts":
        return draft_arguments(make, [4, 2, 3], 4)
    batch = {"slots": make.ints([2, 0, 1]), "null_slot": -1}
    if step != "decode":
        batch["has_state"] = make.ints([1, 0, 1], torch.bool)
    if step == "prefill":
        batch["starts"] = make.ints([0, 70, 71, 80])
    return gdn_arguments(make, 80 if step == "prefill" else 3, 3) | batch


def run(step, given):
    inputs = gdn.GdnInputs(*(given[name] for name in INPUTS[:4]))
    weights = blocks.GdnWeights(None, None, *(given[name] for name in (*INPUTS[4:], "eps")), None)
    batch = {name: given.get(name) for name in (*INDICES, "has_state", "null_slot")}
    state = blocks.GdnState(given["conv_state"], given["state"], **batch)
    ring = blocks.GdnRing(*(given[name] for name in RING)) if step in RINGS else None
    if "has_state" not in given:
        return gdn.decode(inputs, weights, state, ring, static_weights=True)
    out = inputs.gate.new_empty(inputs.gate.shape)
    gdn.prefill_into(out, inputs, weights, state)
    return out


def edited(step, names, edit):
    given = arguments_of(step)
    return given | {name: edit(given[name]) for name in names if name in given}


def as_layout(layout):
    return lambda tensor: laid_out(tensor, layout)


def padded_slots(pool):
    return torch.stack([pool, pool], 1)[:, 0]


HARMLESS = {
    **{
        layout: ((*INPUTS, *INDICES, "has_state", "conv_state", "counts"), as_layout(layout))
        for layout in ("transposed", "padded", "offset", "spaced")
    },
    "b alone spaced": (["b"], as_layout("spaced")),
    "int64": (INDICES, torch.Tensor.long),
    "fp32 gates": (["b", "a", "dt_bias", "norm_weight"], torch.Tensor.float),
    "b alone fp32": (["b"], torch.Tensor.float),
    "padded slots": (["conv_state", "state", *RING], padded_slots),
}


@pytest.mark.gpu
@pytest.mark.parametrize("step", KERNELS)
@pytest.mark.parametrize("change", HARMLESS)
def test_what_callers_pass_changes_no_bit(warned, step, change):
    plain, given = arguments_of(step), edited(step, *HARMLESS[change])
    assert torch.equal(run(step, given), run(step, plain))
    assert all(torch.equal(given[pool], plain[pool]) for pool in ("conv_state", "state"))
    assert not warned


@pytest.mark.gpu
@pytest.mark.profiled
@pytest.mark.parametrize("step", KERNELS)
def test_with_no_warning_the_tuned_kernel_runs(warned, step):
    calls = [edited(step, *change) for change in HARMLESS.values()]
    launched = kernels_of(lambda: [run(step, given) for given in calls])
    assert launched.count(KERNELS[step]) == len(calls) and not warned


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("steps", "names", "edit", "cause"),
    [
        (KERNELS, ["state"], as_layout("offset"), "state's rows"),
        (list(KERNELS)[1:], ["gate"], torch.Tensor.float, "gate is not of qkv's dtype"),
        ([*RINGS, "prefill"], ["conv_weight"], torch.Tensor.float, "weight is not of its input's"),
        (RINGS, ["conv_state"], torch.Tensor.float, "state is not of qkv's dtype"),
        (RINGS, ["state"], as_layout("padded"), "state or ring is not contiguous"),
        (RINGS, ["keys"], as_layout("transposed"), "state or ring is not contiguous"),
        (RINGS, RING[:3], lambda part: torch.cat([part, part], 2), "over 16 entries"),
    ],
)
def test_one_warning_names_the_cause(warned, steps, names, edit, cause):
    flags._COREX_STRICT = True
    for step in steps:
        warned.clear()
        paths._reported.clear()
        for _ in range(2):
            run(step, edited(step, names, edit))
        (warning,) = warned
        assert "portable kernel" in warning and cause in warning


@pytest.mark.gpu
@pytest.mark.profiled
def test_a_wide_convolution_weight_leaves_the_delta_rule_in_chunks(warned):
    plain, wide = arguments_of("prefill"), edited("prefill", ["conv_weight"], torch.Tensor.float)
    assert_close(run("prefill", wide), run("prefill", plain), scale=4)
    assert "scan_kernel" in kernels_of(lambda: run("prefill", wide))


@pytest.mark.gpu
def test_an_int64_slot_beyond_int32_is_a_bad_slot():
    given = edited("rings", ["slots"], torch.Tensor.long)
    given["slots"][1] += 1 << 32
    out = run("rings", given)
    assert out[1].isnan().all() and out[::2].isfinite().all()


@pytest.mark.parametrize("step", ["GDN block", "GDN drafts", "GDN rings", "GDN prefill"])
@pytest.mark.parametrize(("size", "taps", "warnings"), [(128, 4, 0), (64, 4, 1), (128, 2, 1)])
def test_other_sizes_are_reported_for_every_step(warned, step, size, taps, warnings):
    site = Site(AbsentGpu(90), torch.bfloat16, 1, key_size=size, value_size=size, taps=taps)
    paths.choose(step, site)
    assert len(warned) == warnings and all("heads of 128" in warning for warning in warned)
