"""The set-up that `corex-ops doctor` reports: library, vLLM, modules and flags."""

import json
import os
import pkgutil
import re
import subprocess
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from corex_ops import _library
from corex_ops.compat import MODULES
from model_patches import flags
from model_patches.tools import shims
from model_patches.tools.cli.main import main
from model_patches.tools.doctor import self_tests, vllm_copies
from model_patches.tools.doctor.report import Model, examine
from model_patches.tools.doctor.text import render

ROOT = Path(__file__).parents[2]
QK_MAP = "gdn.gdn_qk_map", "corex_gdn_qk_map", "qk_map"
needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")


def python(*arguments, cwd=ROOT, **variables):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": path} | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
    )


def in_new_process(*arguments, **options):
    done = python("-m", "model_patches.tools.cli.main", "doctor", "--json", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert all(finding["remedy"] in render(report) for finding in report["findings"])
    return report


def set_up():
    return examine()


def found(report, level):
    findings = [finding for finding in report["findings"] if finding["level"] == level]
    return "\n".join(f"{finding['problem']}. {finding['remedy']}" for finding in findings)


@pytest.fixture
def old_vllm(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "vllm"
    folder.mkdir()
    (folder / "__init__.py").write_text("raise SystemExit('doctor must not import vLLM')\n")
    (folder / "_version.py").write_text("__version__: str\n__version__ = version = '0.6.3'\n")
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


def test_a_sound_set_up_has_no_fault_and_imports_nothing_slow():
    code = """
import sys
from model_patches.tools.cli.main import main
assert main(["doctor", "--model", "35B-A3B"]) == 0
assert not {"vllm", "transformers", "torch._dynamo"} & sys.modules.keys()
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stdout + done.stderr
    variables = [flag.variable for flag in flags.FLAGS.values()]
    for text in (str(_library.PATH), torch.__version__, *MODULES, *variables, "No faults."):
        assert text in done.stdout
    assert "not run" not in done.stdout


@pytest.mark.parametrize("name", MODULES)
def test_every_function_passes_its_self_test(name, device):
    module = import_module(f"corex_ops.compat.{name}")
    for function in module.__all__:
        self_tests.run(name, function, getattr(module, function), device)


@pytest.mark.parametrize(
    ("op", "name", "function", "spoil", "message"),
    [
        (*QK_MAP, lambda f: lambda *x: f(*x) * 1.02, "differs"),
        (*QK_MAP, lambda f: lambda *x: f(*x) * torch.nan, "differs"),
        (*QK_MAP, lambda f: lambda *x: f(*x).half(), "float16"),
        (
            "gdn.gdn_delta_rule",
            "corex_gdn_packed_decode",
            "packed_decode",
            lambda f: lambda *x: f(*x[:-1], x[-1].clone()),
            "an argument differs",
        ),
        ("norm.rms_norm_into", "ix_full_bridge", "rms_norm", lambda f: lambda *x: 1 / 0, "by zero"),
    ],
)
def test_a_wrong_kernel_is_a_fault(op, name, function, spoil, message, monkeypatch, capsys):
    monkeypatch.setattr(f"corex_ops.ops.{op}", spoil(pkgutil.resolve_name(f"corex_ops.ops.{op}")))
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert f"FAULT: {name}.{function} fails its self-test on cpu" in text
    assert re.search(rf"FAILED: [\w, ]*\b{function}", text) and message in text


def test_another_torch_build_and_a_flag_set_to_maybe_are_both_named(broken_library):
    report = in_new_process(
        "--model=tiny",
        COREX_LIBRARY=str(broken_library),
        VLLM_USE_COREX_LINEAR="maybe",
        VLLM_USE_IX_FUSED_MOE=" Off ",
        CUDA_VISIBLE_DEVICES="-1",
    )
    faults = found(report, "fault")
    assert len(faults.splitlines()) == 2
    assert "from_another_torch" in faults and "VLLM_USE_COREX_LINEAR is 'maybe'" in faults
    assert report["library"]["file"] == str(broken_library)
    assert all(m["functions"] and m["self_test"] == {"cpu": "not run"} for m in report["modules"])
    values = {flag["name"]: (flag["value"], flag["source"]) for flag in report["flags"]}
    assert values["_USE_COREX_LINEAR"] == (None, "environment")
    assert values["_USE_IX_FUSED_MOE"] == (False, "environment")
    assert values["_USE_NAIVE_BATCHED_MOE"] == (False, "default")
    first = {row["layer"]: row for row in report["model"]["paths"] if row["tokens"] == 1}
    assert first["MoE block"]["passed_over"][0]["reason"] == "VLLM_USE_IX_FUSED_MOE is off"
    assert first["routing"]["path"] == "torch"
    assert "from_another_torch" in first["routing"]["passed_over"][0]["reason"]


def test_a_library_older_than_the_python_files_is_a_fault(tmp_path):
    source = """const char* corex_cuda_archs() { return ""; }
        const char* corex_instruction_sets() { return "portable"; }
        const char* corex_plan() { return 0; }
        void corex_listen_for_untuned() {}
        int corex_use_instruction_set() { return 1; }
        int corex_max_gpu_scratch_floats() { return 0; }"""
    library = tmp_path / "libcorex.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    report = in_new_process(COREX_LIBRARY=str(library))
    assert "from another version: it lacks the op" in found(report, "fault") and report["flags"]


def test_a_variable_that_matches_no_flag_gets_the_nearest_name(monkeypatch):
    nearest = {
        "VLLM_USE_COREX_MOE_TOP_K_SOFTMAX": "VLLM_USE_COREX_MOE_TOPK_SOFTMAX",
        "VLLM_USE_COREX_STRICT": "VLLM_COREX_STRICT",
        "_USE_COREX_MOE_DIRECT_ROUTED": "VLLM_USE_COREX_MOE_DIRECT_ROUTED",
        "vllm_use_ix_fused_moe": "VLLM_USE_IX_FUSED_MOE",
    }
    for name in nearest:
        monkeypatch.setenv(name, "0")
    report = set_up()
    assert report["ok"] and report["unknown_variables"] == nearest
    assert "VLLM_USE_COREX_STRICT matches no flag" in found(report, "warning")


def test_having_no_vllm_is_no_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    report = examine(Model("tiny"))
    assert report["ok"] and report["vllm"]["imported"] is None and report["model"]["paths"]
    assert "vLLM is not installed" in render(report)


@needs_vllm
def test_a_source_checkout_shadows_the_installed_vllm(tmp_path):
    installed = Path(find_spec("vllm").origin).parent.resolve()
    checkout = tmp_path.resolve() / "vllm"
    checkout.mkdir()
    for entry in installed.iterdir():
        if entry.name not in ("_version.py", "__pycache__"):  # which a build would write
            (checkout / entry.name).symlink_to(entry)

    report = in_new_process(cwd=tmp_path)
    assert report["ok"]
    assert report["vllm"]["imported"] == {"folder": str(checkout), "version": "dev"}
    assert str(installed) in [copy["folder"] for copy in report["vllm"]["shadowed"]]
    assert f"{checkout} shadows" in found(report, "warning")

    code = f"""
import vllm, vllm.plugins
assert vllm.__path__ == [{str(checkout)!r}] and vllm.__version__ == "dev"
vllm.plugins.load_general_plugins()
from vllm import corex_moe_topk_softmax
assert corex_moe_topk_softmax.__name__.startswith("corex_ops.")
assert vllm.ModelRegistry.models["Qwen3_5MoeForCausalLM"].module_name.startswith("model_patches.")
"""
    done = python("-B", "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_script_also_sees_a_checkout_that_only_python_m_would_import(old_vllm, monkeypatch):
    checkout = old_vllm.parent / "work" / "vllm"
    checkout.mkdir(parents=True)
    (checkout / "__init__.py").touch()
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    monkeypatch.chdir(checkout.parent)
    report = set_up()
    assert report["vllm"]["imported"]["folder"] == str(old_vllm)
    assert f"import {checkout}, which shadows {old_vllm}" in found(report, "warning")


def test_an_old_vllm_is_a_fault_only_in_strict_mode(old_vllm, monkeypatch):
    report = examine(Model("tiny"))
    assert report["ok"] and "not 0.6.3" in report["model"]["stays_on_vllm"][0]
    monkeypatch.setattr(flags, "_COREX_STRICT", True)
    assert "not 0.6.3" in found(set_up(), "fault")


def test_entry_points_that_are_missing_or_left_out(old_vllm, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other,corex_cpu")
    report = set_up()
    assert report["ok"] and "leaves out corex," in found(report, "warning")
    assert report["modules"][0]["from_vllm"]["with_plugin"] is None
    monkeypatch.setattr(vllm_copies.metadata, "entry_points", lambda **_: metadata.EntryPoints())
    assert "corex is not in vllm.general_plugins" in found(set_up(), "fault")


def test_it_says_whose_module_each_name_gives(old_vllm):
    def bridge(report):
        return next(m["from_vllm"] for m in report["modules"] if m["name"] == "ix_unified_bridge")

    assert bridge(set_up()) == {"bare": None, "with_plugin": "corex-ops"}
    theirs = old_vllm / "ix_unified_bridge.so"
    theirs.write_bytes(b"does not load")
    report = set_up()
    assert report["ok"] and bridge(report) == {"bare": str(theirs), "with_plugin": "corex-ops"}
    shims.install(old_vllm, MODULES)
    report = set_up()
    assert report["ok"] and bridge(report)["bare"] == "corex-ops"
    (old_vllm / "ix_full_bridge.py").unlink()
    assert "only 16 of the 17 shims" in found(set_up(), "fault")
