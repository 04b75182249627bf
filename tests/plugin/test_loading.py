"""What happens at import, each time in a new interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
LOAD_PLUGINS = f"""
import vllm
from vllm import envs
from vllm.plugins import load_general_plugins
load_general_plugins()
print("MODULE", vllm.ModelRegistry.models["{ARCHITECTURE}"].module_name)
print("FILE", vllm.__file__)
"""
USE_THE_BLOCKS = """
import torch
import corex_ops
from model_patches.blocks.projection import project
try:
    corex_ops.linear(torch.ones(1, 2), [torch.ones(1, 2)])
except RuntimeError as error:
    print("OP", error)
for _ in range(3):
    print("RESULT", project(torch.ones(1, 2), [torch.ones(1, 2)])[0][0].item())
"""


def python(code, cwd=None, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def test_the_ops_and_blocks_need_torch_alone():
    code = "import sys, corex_ops.reference, model_patches.blocks; print(*sys.modules)"
    loaded = python(code).stdout.split()
    assert "corex_ops" in loaded
    assert not {"vllm", "transformers"} & set(loaded)


@pytest.mark.parametrize("cause", ["undefined symbol", "does not exist"])
def test_another_torch_build(broken_library, cause):
    library = str(broken_library) + ("" if cause == "undefined symbol" else ".gone")
    run = python(USE_THE_BLOCKS, COREX_LIBRARY=library)
    assert run.stdout.count("RESULT 2.0") == 3
    assert "OP corex_ops.linear cannot run" in run.stdout and cause in run.stdout
    (warning,) = (line for line in run.stderr.splitlines() if cause in line)
    assert "RuntimeWarning: corex_ops" in warning and "Rebuild" in warning

    strict = python(USE_THE_BLOCKS, COREX_LIBRARY=library, VLLM_COREX_STRICT="1")
    assert "RESULT" not in strict.stdout
    assert "FallbackError" in strict.stderr and cause in strict.stderr


def test_a_source_checkout_shadows_the_installed_vllm(tmp_path):
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    (tmp_path / "vllm").mkdir()
    for entry in installed.iterdir():
        if entry.name != "_version.py":  # which only a build writes
            (tmp_path / "vllm" / entry.name).symlink_to(entry)
    out = python(LOAD_PLUGINS, cwd=tmp_path).stdout
    assert f"FILE {tmp_path}" in out
    assert "MODULE model_patches.engine.qwen3_5.model" in out


def test_the_master_switch_leaves_stock_in_place():
    assert "MODULE vllm." in python(LOAD_PLUGINS, VLLM_USE_COREX="0").stdout


def test_on_an_untested_torch_the_plugin_warns_and_stands_aside():
    version = "2.15.0.dev1"
    run = python(f"import torch, vllm\ntorch.__version__ = {version!r}" + LOAD_PLUGINS)
    assert "MODULE vllm." in run.stdout
    assert (run.stdout + run.stderr).count(f"needs torch 2.11 to 2.14, not {version}") == 1


def test_without_our_library_a_deployments_own_module_stays(tmp_path):
    (tmp_path / "vllm").mkdir()
    for name in "__init__", "corex_moe_topk_softmax":
        (tmp_path / "vllm" / f"{name}.py").touch()
    code = "from model_patches.engine import vllm_names\nvllm_names.provide()\n"
    code += "from vllm import corex_moe_topk_softmax as module\nprint(module.__name__)"
    assert python(code, tmp_path, COREX_LIBRARY="gone").stdout == "vllm.corex_moe_topk_softmax\n"


def test_a_cache_that_ignores_flags():
    """vLLM's compile cache is keyed by these factors."""
    code = LOAD_PLUGINS + (
        "from model_patches import flags\n"
        "def key(on):\n"
        "    flags._USE_COREX_LINEAR = on\n"
        "    return envs.compile_factors()\n"
        "first, off, again = key(False), key(True), key(False)\n"
        "print('KEYS', first['VLLM_USE_COREX_LINEAR'], first == off, first == again)"
    )
    assert "KEYS False False True" in python(code).stdout
