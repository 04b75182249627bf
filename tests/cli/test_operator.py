"""What an operator is told where our layers do not run, each time by a real command."""

import getpass
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

from model_patches import flags
from model_patches.checkpoints import text_config, write_config, write_random_checkpoint
from model_patches.dispatch.chips import why_chip_stays_stock
from model_patches.dispatch.versions import why_not_beside
from model_patches.tools.cli.main import main
from tests.engine.harness import MODEST, ON_GPU
from tests.engine.variants import copy_with, weights_of

COMMAND = [sys.executable, "-m", "model_patches.tools.cli.main"]
STAYS_STOCK = {"hf_overrides": {"output_gate_type": "sigmoid"}}
needs_no_gpu = pytest.mark.skipif(ON_GPU, reason="needs the CPU platform")


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("tiny"), text_config("tiny"))


@pytest.fixture(scope="module")
def untested(tmp_path_factory):
    """The variables under which Python imports this vLLM as a later release."""
    folder = tmp_path_factory.mktemp("release") / "vllm"
    folder.mkdir()
    for entry in Path(find_spec("vllm").origin).parent.iterdir():
        if entry.name != "_version.py":
            (folder / entry.name).symlink_to(entry)
    (folder / "_version.py").write_text("__version__ = '0.99.0'\n__version_tuple__ = 0, 99, 0\n")
    paths = [str(folder.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "VLLM_COREX_ANY_VLLM": "0"}


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        *((name, True) for name in ("0.35.0", "0.36.0", "0.36.2", "0.36.0+cu129", "0.36.0.post1")),
        *((name, False) for name in ("0.34.0", "0.37.0", "0.360.0", "0.36.1rc1.dev7+g0a1b2c3")),
    ],
)
def test_which_releases_count_as_tested(tmp_path, monkeypatch, version, is_tested):
    monkeypatch.setattr(flags, "_COREX_ANY_VLLM", False)
    assert (why_not_beside(tmp_path, version) is None) == is_tested
    monkeypatch.setattr(flags, "_COREX_ANY_VLLM", True)
    assert why_not_beside(tmp_path, version) is None


@pytest.mark.parametrize("chip", [70, 75, 80, 86, 89, 90, 100, 103, 110, 120, 121, 130])
def test_a_gpu_with_tensor_cores_that_we_lack_stays_with_vllm(monkeypatch, chip):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(chip, 10))
    assert bool(why_chip_stays_stock(torch.device("cuda"))) == (chip in (75, 100, 103, 110, 130))
    monkeypatch.setattr(flags, "_COREX_ANY_GPU", True)
    assert why_chip_stays_stock(torch.device("cuda")) is None


WHAT_RUNS = """
import torch, vllm
from prometheus_client import REGISTRY
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm import corex_moe_topk_softmax as module
ids = module.moe_topk_softmax(torch.tensor([[0.0, 2.0, 1.0]]), 2, True)[1].tolist()
ours = vllm.ModelRegistry.models["Qwen3_5ForCausalLM"].module_name.startswith("model_patches")
gauge = REGISTRY.get_sample_value("vllm:corex_accelerated")
print("RUNS", ours, type(current_platform).__name__, ids, gauge)
"""


@needs_no_gpu
def test_on_an_untested_release_only_the_ops_run(untested):
    done = run(sys.executable, "-c", WHAT_RUNS, **untested)
    assert "RUNS False UnspecifiedPlatform [[1, 2]] 0.0" in done.stdout, done.stderr
    (message,) = (line for line in (done.stdout + done.stderr).splitlines() if "corex-ops" in line)
    assert "not 0.99.0" in message and "VLLM_COREX_ANY_VLLM=1" in message

    anyway = run(sys.executable, "-c", WHAT_RUNS, **untested | {"VLLM_COREX_ANY_VLLM": "1"})
    assert "RUNS True CorexCpuPlatform [[1, 2]]" in anyway.stdout
    assert "Check it with `corex-ops verify`" in anyway.stdout + anyway.stderr


def test_the_commands_on_an_untested_release(untested):
    for command in ["verify", "tiny"], ["bench", "model", "tiny"], ["demo"]:
        done = run(*COMMAND, *command, **untested)
        assert (done.returncode, done.stdout) == (2, "")
        assert "not 0.99.0" in done.stderr and len(done.stderr.splitlines()) == 1
    done = run(*COMMAND, "doctor", **untested, VLLM_COREX_REQUIRED="1")
    assert done.returncode == 1 and done.stdout.startswith("Not accelerated: the model override")


@pytest.mark.parametrize("cause", ["untested", "off", "other model"])
def test_required_layers_stop_the_server(tmp_path, tiny, untested, fork_server, cause):
    import transformers

    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    model, variables, message = {
        "untested": (tiny, untested, "not 0.99.0"),
        "off": (tiny, {"VLLM_USE_COREX": "0"}, "are required, but VLLM_USE_COREX is off"),
        "other model": (tmp_path, {}, "are required, but LlamaForCausalLM is another"),
    }[cause]
    server = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    if fork_server:
        server = fork_server.command(server, os.environ | variables)
    done = run(*server, "--host=127.0.0.1", "--port=0", **variables, VLLM_COREX_REQUIRED="1")
    assert done.returncode != 0 and message in done.stdout + done.stderr


@pytest.mark.engine
@pytest.mark.parametrize("command", [["verify"], ["bench", "model"]])
def test_no_verdict_on_stocks_layers(tiny, capsys, command):
    assert main([*command, str(tiny), "--engine-args", json.dumps(MODEST | STAYS_STOCK)]) == 2
    out, err = capsys.readouterr()
    assert not out and err.splitlines()[-1].endswith("the model has output_gate_type='sigmoid'")


def doctor(capsys, *arguments):
    status = main(["doctor", "--json", *map(str, arguments)])
    return status, json.loads(capsys.readouterr().out)


def test_doctor_opens_with_its_verdict(tiny, tmp_path, capsys, monkeypatch):
    def first_line(*arguments):
        main(["doctor", *map(str, arguments)])
        return capsys.readouterr().out.partition("\n")[0]

    assert first_line("--model", tiny).startswith("Accelerated: ")
    other = write_config(tmp_path, text_config("tiny", hidden_act="gelu"))
    assert first_line("--model", other) == "Not accelerated: the model has hidden_act='gelu'"
    monkeypatch.setattr(flags, "_USE_COREX_LINEAR", False)
    assert first_line("--model", tiny) == "Accelerated in part: VLLM_USE_COREX_LINEAR is off"

    monkeypatch.setattr(flags, "_COREX_REQUIRED", True)
    status, report = doctor(capsys, "--model", tiny)
    assert (status, report["accelerated"]) == (0, True)
    status, report = doctor(capsys, "--model", other)
    assert (status, report["accelerated"]) == (1, False)
    assert report["reasons"] == ["the model has hidden_act='gelu'"]


@pytest.mark.engine
def test_doctor_judges_a_command_line(tiny, tmp_path, capsys):
    (tmp_path / "serve.yaml").write_text("enable-lora: true\nlora-target-modules: [o_proj]\n")
    command = "vllm", "serve", tiny, "--dtype", "float16", "--config", tmp_path / "serve.yaml"
    status, report = doctor(capsys, "--", *command)
    assert (status, report["verdict"], report["accelerated"]) == (0, "accelerated in part", True)
    assert "LoRA's targets" in report["reasons"][0] and report["model"]["dtype"] == "float16"
    assert "corex.fused_moe" in {row["path"] for row in report["model"]["paths"]}

    status, report = doctor(
        capsys, "--", tiny, "--hf-overrides", json.dumps(STAYS_STOCK["hf_overrides"])
    )
    assert (status, report["accelerated"]) == (0, False)
    assert report["reasons"] == ["the model has output_gate_type='sigmoid'"]


@pytest.mark.engine
def test_doctor_finds_what_would_stop_a_command_line(tiny, tmp_path, capsys):
    tensors = {name: value for name, value in weights_of(tiny).items() if name != "lm_head.weight"}
    status, report = doctor(capsys, "--", copy_with(tiny, tmp_path / "lacks", tensors))
    assert (status, report["accelerated"]) == (1, False)
    assert report["reasons"][0].endswith("lacks tensors that the model reads: lm_head.weight")
    assert doctor(capsys, "--", tmp_path / "lacks", "--runner=pooling", "--convert=embed")[0] == 0
    (file,) = (tmp_path / "lacks").glob("*.safetensors")
    os.truncate(file, 100_000)
    assert "cut short" in doctor(capsys, "--", tmp_path / "lacks")[1]["reasons"][0]
    file.unlink()
    assert "holds no weights" in doctor(capsys, "--", tmp_path / "lacks")[1]["reasons"][0]
    assert main(["doctor", "--", str(tiny), "--no-such-option"]) == 2
    assert "unrecognized arguments: --no-such-option" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"hidden_size": "256"}, "hidden_size"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"rope_parameters": 7}, "rope_parameters"),
        ({"rope_parameters": {"rope_theta": "1e7"}}, "rope_theta is '1e7'"),
        ({"rope_parameters": {"rope_type": "yarm"}}, "rope_type is 'yarm'"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_damaged_config_is_one_line_and_no_verdict(tmp_path, capsys, entry, named):
    folder = write_config(tmp_path, text_config("tiny", **entry))
    assert main(["verify", str(folder)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    status, report = doctor(capsys, "--model", folder)
    assert named in line and status == 1 and named in report["reasons"][0]


def is_busy(command, process):
    """Whether the demo's server listens, or `verify` has an engine with a process group."""
    children = process.children(recursive=True)
    try:
        sockets = [socket for child in children for socket in child.net_connections()]
    except psutil.NoSuchProcess:  # Start-up runs short-lived helpers.
        return False
    if command == "verify":
        return bool(sockets)
    return len(children) > 1 and any(socket.status == "LISTEN" for socket in sockets)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("command", "number"),
    [("demo", signal.SIGTERM), ("verify", signal.SIGHUP), ("verify", signal.SIGINT)],
)
def test_a_signal_leaves_nothing_behind(tmp_path_factory, command, number):
    temporary = tmp_path_factory.mktemp("t")
    variables = {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": f"{temporary}-cache"}
    # A shell without job control has its background jobs ignore SIGINT.
    process = psutil.Popen(
        [*COMMAND, command, "tiny"],
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    while not is_busy(command, process):
        assert process.poll() is None
        time.sleep(0.1)
    children = process.children(recursive=True)
    process.send_signal(number)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + number and "Traceback" not in err
    _, left = psutil.wait_procs(children, timeout=5)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    # vLLM's libraries keep their caches in a folder named after the user.
    assert {file.name for file in temporary.iterdir()} <= {getpass.getuser()}
