import json
import time

import pytest
import torch

import corex_ops
from corex_ops import reference
from model_patches import checkpoints
from model_patches.tools.cli.main import main
from model_patches.tools.op_bench import timer, vllm_kernels
from model_patches.tools.op_bench.cases import CASES, OP_OF_CASE, function_of
from model_patches.tools.op_bench.inputs import Inputs

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_sweep(monkeypatch):
    monkeypatch.setattr(timer, "_SWEEP_BYTES", {"cpu": 1 << 20, "cuda": 64 << 20})


def inputs(device=CPU, dtype=torch.bfloat16, **sizes):
    config = checkpoints.text_config("tiny", layer_types=["full_attention"] * 2, **sizes)
    return Inputs(config, 1, device, dtype)


def bench(capsys, *arguments, status=0):
    assert main(["bench", "ops", "--model", "tiny", *arguments]) == status
    return capsys.readouterr()


def tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors(item)]
    if not isinstance(value, torch.Tensor):
        return []
    return [value.float() if value.dtype == torch.float8_e4m3fn else value]


def test_every_op_has_a_case():
    ops = {name for name in corex_ops.__all__ if hasattr(torch.ops.corex, name)}
    assert set(CASES) == ops | {"direct_routed", *OP_OF_CASE}
    assert set(vllm_kernels.KERNELS) <= set(CASES)


@pytest.mark.parametrize("op", CASES)
def test_both_sides_of_a_case_do_the_same_job(op, device):
    ours, theirs = (CASES[op](inputs(device, torch.float32), 3) for _ in range(2))
    actual = function_of(op, corex_ops)(*ours.arguments, **ours.options)
    expected = function_of(op, reference)(*theirs.arguments)
    torch.testing.assert_close(
        tensors([actual, ours.arguments]),
        tensors([expected, theirs.arguments]),
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_report(device, capsys, monkeypatch):
    monkeypatch.setattr(vllm_kernels, "KERNELS", {})
    output = bench(capsys, "--json", "--tokens", "2", "--tp", "2", "--device", device.type)
    report = json.loads(output.out)
    assert [result["op"] for result in report["results"]] == list(CASES)
    assert f"({len(CASES)} of {len(CASES)})" in output.err
    for result in report["results"]:
        floor = result["bytes"] / report["bytes_per_second"] * 1e6
        assert result["corex"]["reason"] is None, result
        for side in (result["corex"], result["torch"]):
            assert side["us"] > 0 and side["share_of_floor"] == pytest.approx(floor / side["us"])


@pytest.mark.parametrize(
    ("weights", "share"), [("fp8", 0.5), ("int4", 0.25), ("fp8_rows", 0.5), ("nvfp4", 0.28)]
)
def test_quantized_weights(capsys, weights, share):
    def bytes_of_linear(*options):
        (result,) = json.loads(bench(capsys, "--json", "--device", "cpu", *options, "linear").out)[
            "results"
        ]
        assert result["corex"]["us"] > 0 and result["torch"]["us"] > 0
        return result["bytes"]

    assert bytes_of_linear("--weights", weights) / bytes_of_linear() == pytest.approx(
        share, abs=0.02
    )


def test_narrow_experts_take_smaller_4_bit_groups(capsys):
    options = "--json", "--device", "cpu", "--weights", "int4", "norm_fused_moe"
    (result,) = json.loads(bench(capsys, *options).out)["results"]
    assert result["corex"]["us"] > 0

    odd = inputs(moe_intermediate_size=48)
    odd.weights = "int4"
    with pytest.raises(ValueError, match=r"48 columns .* no whole 4-bit groups"):
        odd.expert_weights()


def test_the_floor_counts_only_the_experts_in_use():
    case = CASES["experts_up"](inputs(), 1)
    x, out, ids, two_experts = 256 * 2, 2 * 64 * 2, 2 * 4, 2 * 128 * 256 * 2
    assert case.bytes_moved(corex_ops.experts_up(*case.arguments)) == x + out + ids + two_experts


@pytest.mark.parametrize(("name", "experts"), [("skewed_moe", 2), ("one_expert_moe", 1)])
def test_skewed_cases_send_every_token_to_the_same_experts(name, experts):
    x, router, *_, top_k, _ = CASES[name](inputs(), 50).arguments
    _, ids = corex_ops.topk_softmax(x @ router.T, top_k, True)
    assert len(ids.unique()) == experts


def test_no_call_of_a_pass_reads_the_weights_of_another():
    made = inputs(num_experts=64)
    weights = [CASES["linear"](made, 1).arguments[1][0] for _ in range(8)]
    assert len({weight.data_ptr() for weight in weights}) == 8
    ids = torch.cat([CASES["experts_up"](made, 1).arguments[2] for _ in range(32)])
    assert len(ids.unique()) == 64


def test_the_time_is_that_of_one_call():
    us, _ = timer.Timer(CPU).microseconds([lambda: time.sleep(0.002)] * 20)
    assert 2_000 <= us < 40_000


@pytest.mark.gpu
def test_a_call_that_waits_for_the_gpu_is_timed_without_a_graph():
    clock, x = timer.Timer(torch.device("cuda")), torch.ones(8, device="cuda")
    assert clock.microseconds([lambda: x.sum().item()])[1]
    assert not clock.microseconds([x.sum])[1]


def test_a_vllm_kernel_that_fails_shows_its_reason(capsys, monkeypatch):
    def missing(*_):
        print("a line of vLLM's log")
        raise ImportError("libcuda.so.1 is missing")

    kernels = {
        "linear": missing,
        "add_rms_norm": lambda *_: lambda: 1 / 0,
        "silu_gate": lambda x, gate: lambda: x * gate,
    }
    monkeypatch.setattr(vllm_kernels, "on_device", lambda device: kernels)
    text = bench(capsys, *kernels).out
    assert "vLLM: ImportError: libcuda.so.1 is missing (linear)" in text
    assert text.count("unavailable") == 2 and "ZeroDivisionError" in text
    results = json.loads(bench(capsys, *kernels, "--json").out)["results"]
    assert [result["vllm"]["us"] is None for result in results] == [True, True, False]


def test_an_op_of_ours_that_fails_fails_the_command(capsys, monkeypatch):
    monkeypatch.setattr(corex_ops, "silu_gate", lambda *_: 1 / 0)
    assert "corex: ZeroDivisionError" in bench(capsys, "silu_gate", status=1).out


@pytest.mark.gpu
@pytest.mark.engine
def test_vllms_kernels_run(capsys):
    pytest.importorskip("vllm")
    results = json.loads(bench(capsys, *vllm_kernels.KERNELS, "--json").out)["results"]
    assert {r["op"]: r["vllm"]["reason"] for r in results if r["vllm"]["us"] is None} == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax"], "there is no op softmax"),
        (["--model", "27B"], "dense model"),
        (["--tp", "3"], "does not divide"),
        (["gdn_decode", "--tokens", "2048"], "at most 256"),
        (["--tokens", ""], "nothing to time"),
    ],
)
def test_wrong_arguments(arguments, message, capsys):
    assert message in bench(capsys, *arguments, status=2).err
