"""bench ops --sweep. Without a GPU, vLLM's layers run on the CPU platform or have stand-ins."""

import json
import subprocess
import sys

import pytest
import torch

from corex_ops import planner, reference
from corex_ops.support import AbsentGpu
from model_patches.checkpoints import text_config
from model_patches.tools.cli import sweep_report
from model_patches.tools.cli.main import main
from model_patches.tools.op_bench import rivals, sweep, timer
from model_patches.tools.op_bench.inputs import Inputs
from model_patches.tools.op_bench.jobs import Job, our_layer
from tests.cli.test_bench_chart import texts
from tests.engine.harness import dense_config

CPU = torch.device("cpu")
HEAD = {"commands": [], "device": "a card", "dtype": "bfloat16", "versions": {}}


@pytest.fixture(autouse=True)
def small_sweep(monkeypatch):
    monkeypatch.setattr(timer, "_SWEEP_BYTES", {"cpu": 1 << 20, "cuda": 64 << 20})


def bench(capsys, *arguments, status=0):
    command = ["bench", "ops", "--sweep", "--model=tiny", "--tp=1", "--tokens=1,5", "--device=cpu"]
    assert main([*command, *map(str, arguments)]) == status
    return capsys.readouterr()


@pytest.fixture
def stand_ins(monkeypatch):
    """Marlin does not start, CUTLASS fails for five tokens, and the others do nothing."""
    ours = sweep._maker

    def maker(job, kernel, *rest):
        if kernel == "marlin":
            raise ImportError("no such library")
        layer = lambda x, residual: 1 / (len(x) - 5 if kernel == "cutlass" else 1)  # noqa: E731
        return ours(job, kernel, *rest) if kernel == rivals.OURS else lambda router: layer

    takes = rivals.takes
    monkeypatch.setattr(rivals, "takes", lambda *given: takes(*given[:-1], "cuda"))
    monkeypatch.setattr(sweep, "_maker", maker)


def test_every_job_and_format_runs_on_the_blocks(tmp_path, capsys, device):
    (tmp_path / "config.json").write_text(json.dumps(dense_config(intermediate_size=256)))
    options = f"--model=tiny,{tmp_path}", "--tp=1,2", f"--device={device.type}", "--kernels=corex"
    cells = json.loads(bench(capsys, "--json", *options).out)["cells"]
    assert len(cells) == 2 * 2 * 5 * 4 * 2 and {cell["job"] for cell in cells} == set(rivals.JOBS)
    for cell in cells:
        assert cell["us"]["corex"] > 0 and cell["speedup"] is None
        assert (f"[{cell['weights'].removesuffix('_rows')}]" in cell["path"]) == (
            cell["weights"] != "plain"
        )
        assert ("fused_moe" in cell["path"]) <= (cell["job"] == "moe")


@pytest.mark.parametrize("model", rivals.SIZES)
def test_the_counts_have_both_sides_of_each_switch_point(model):
    hopper, config = AbsentGpu(90), text_config(model)
    for weights in rivals.FORMATS:
        job = Job(model, weights, 4, "qkv", config)
        switches = planner.switches(hopper, torch.bfloat16, list(job.matrices().values()))
        lasts = {switches.most_direct, switches.most_gemm, switches.fewest_fp8 - 1}
        counts = job.token_counts(hopper, torch.bfloat16)
        assert all({last, last + 1} <= set(counts) for last in lasts if 0 < last < 8192)
        assert (counts[0], counts[-1]) == (1, 8192)
        top_k = config.get("num_experts_per_tok", 0)
        mlp = job._replace(job="moe" if top_k else "mlp")
        matrices = list(mlp.matrices().values())[0 if top_k else 1 :]
        last = planner.switches(hopper, torch.bfloat16, matrices, top_k=top_k).most_direct
        assert {last, last + 1} - {0} <= set(mlp.token_counts(hopper, torch.bfloat16))


def test_a_kernel_that_fails_is_unavailable_and_the_rest_go_on(capsys, stand_ins):
    one, five = json.loads(bench(capsys, "out", "--weights=fp8", "--json").out)["cells"]
    assert one["unavailable"] == {"marlin": "ImportError: no such library"}
    assert five["unavailable"].keys() == {"marlin", "cutlass"} and "flashinfer" in five["us"]
    assert five["us"][five["best"]] == min(five["us"].values()) and five["speedup"] < 1
    printed = bench(capsys, "out", "qkv", "--weights=fp8")
    assert "marlin is unavailable in 4 cells, such as tiny fp8 1 out 1: Import" in printed.out
    assert printed.err.rindex("cutlass") < printed.err.index("deep_gemm")


def test_a_failure_of_ours_fails_the_command(capsys, monkeypatch):
    monkeypatch.setattr(sweep, "our_layer", lambda *_: 1 / 0)
    assert "corex is unavailable" in bench(capsys, "out", status=1).out


def test_a_report_keeps_the_cells_of_a_stopped_run_and_takes_more(tmp_path, capsys, stand_ins):
    file, real = tmp_path / "sweep.json", sweep._maker

    def stopped(job, *rest):
        return sys.exit(143) if job.job == "out" else real(job, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sweep, "_maker", stopped)
        bench(capsys, "qkv", "out", "--weights=plain", "--report", file)
    before = json.loads(file.read_text())["cells"]
    assert [cell["job"] for cell in before] == ["qkv"] * 2
    bench(capsys, "qkv", "out", "--weights=plain", "--kernels=corex", "--report", file)
    report = json.loads(file.read_text())
    old, new = before[0]["us"], report["cells"][2]["us"]
    assert len(report["cells"]) == 4 and len(report["commands"]) == 2
    assert old["cublas"] == new["cublas"] and old["corex"] != new["corex"]
    assert "another dtype" in bench(capsys, "--dtype=float16", "--report", file, status=2).err


def report_of(job, times):
    cells = sweep_report.Cells(HEAD, None)
    for tokens, (ours, theirs) in times.items():
        place = "27B", "fp8", 1, job, tokens
        cells.add(place, "corex", {"us": ours, "path": "few" if tokens < 5 else "many"})
        cells.add(place, "cutlass", {"us": theirs})
        cells.add(place, "marlin", {"us": 2 * theirs})
    return cells.save()


def test_losses_and_cliffs(tmp_path):
    times = {1: (10, 20), 4: (10.2, 10), 5: (12, 11), 16: (10, 10), 64: (40, 50), 128: (90, 99)}
    report = report_of("qkv", times)
    assert [(cell["tokens"], cell["best"]) for cell in report["behind"]] == [(5, "cutlass")]
    assert [cliff["tokens"] for cliff in report["cliffs"]] == [[4, 5], [5, 16], [64, 128]]
    assert [cliff["tokens"] for cliff in report_of("moe", times)["cliffs"]] == [[5, 16], [64, 128]]
    assert "10.2 to 12.0  few, then many" in sweep_report.text(report)

    (tmp_path / "sweep.json").write_text(json.dumps(report))
    assert main(["bench", "chart", str(tmp_path / "sweep.json"), f"--output={tmp_path}/a.svg"]) == 0
    assert {"27B, fp8", "qkv, --tp 1"} <= set(texts(tmp_path / "a.svg"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["linear"], "there is no job linear"),
        (["--weights=fp4"], "there is no format fp4"),
        (["--kernels=cudnn"], "there is no kernel cudnn"),
        (["mlp"], "none of these kernels"),
        (["--kernels=cublas"], "none of these kernels"),
        (["--tp=1,3"], "does not divide"),
        (["--report=nowhere/sweep.json"], "cannot write"),
    ],
)
def test_wrong_arguments(arguments, message, capsys):
    assert message in bench(capsys, *arguments, status=2).err


@torch.no_grad()
def compare_with_stocks_layers():
    """Given our weights, each of vLLM's layers gives our result. It starts a process group."""
    from model_patches.engine.cpu_platform.worker import use_torch_layers
    from model_patches.tools.op_bench import vllm_layers

    def in_torch(norm, x, residual=None):
        return reference.add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)

    vllm_layers.Qwen3_5RMSNorm.forward = in_torch
    use_torch_layers()
    for name in rivals.JOBS:
        config = dense_config() if name == "mlp" else text_config("tiny")
        job, inputs = Job("tiny", "plain", 2, name, config), Inputs(config, 2, CPU, torch.float32)
        x = inputs.random(5, next(iter(job.matrices().values())).shape[-1])
        router = inputs.weight("mlp.gate.weight") if name == "moe" else None
        with vllm_layers.on_backends(job, inputs, "auto", "auto") as engine:
            _, layer = (vllm_layers.StockLayer(job, inputs, router, engine) for _ in range(2))
            held = {tuple(p.shape): p.data for p in layer.parameters()}
            inputs.weight = lambda key, held=held, shapes=inputs.shapes: held[shapes[key]]
            theirs = layer(x.clone(), x.clone())
        ours, _ = our_layer(job, inputs, router)(x, x)
        theirs = [theirs[0], *theirs[1]] if name == "gdn_in" else [theirs]
        torch.testing.assert_close([ours] if torch.is_tensor(ours) else list(ours), theirs)
    assert not engine.compilation_config.static_forward_context


@pytest.mark.engine
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU platform")
def test_both_sides_do_the_same_job():
    code = "from tests.cli.test_bench_sweep import *; compare_with_stocks_layers()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.gpu
@pytest.mark.engine
def test_vllms_built_kernels_run():
    command = [sys.executable, "-m", "model_patches.tools.cli.main", "bench", "ops", "--sweep"]
    command += ["--model=35B-A3B", "--tp=4", "--tokens=1,333", "--json"]
    done = subprocess.run(
        [*command, "--kernels=corex,cublas,marlin,triton"], stdout=subprocess.PIPE
    )
    cells = json.loads(done.stdout)["cells"]
    assert [cell for cell in cells if cell["unavailable"] or not cell["speedup"]] == []
