import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from model_patches.engine.cpu_platform import detection
from model_patches.engine.cpu_platform.detection import platform_if_needed
from model_patches.plugin import cpu_platform

OURS = "model_patches.engine.cpu_platform.platform.CorexCpuPlatform"


@pytest.fixture
def machine(monkeypatch):
    """A stand-in for vLLM on a machine with no device, and the platform plugins installed."""
    builtin = {"cuda": lambda: None, "cpu": lambda: None}
    plugins = {"corex_cpu": cpu_platform}
    platform = SimpleNamespace(uses_standalone_cpu_model_runner=lambda: False)
    vllm = SimpleNamespace(
        __file__="vllm/__init__.py",
        __version__="0.36.0",
        envs=SimpleNamespace(VLLM_PLUGINS=None),
        platforms=SimpleNamespace(builtin_platform_plugins=builtin, Platform=platform),
    )

    def entry_points(group):
        return [SimpleNamespace(name=name, load=lambda f=f: f) for name, f in plugins.items()]

    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(detection, "entry_points", entry_points)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    return SimpleNamespace(vllm=vllm, builtin=builtin, plugins=plugins)


def test_steps_in_when_nothing_else_does(machine):
    machine.plugins["idle"] = lambda: None
    machine.plugins["broken"] = lambda: 1 / 0
    assert [platform_if_needed(), platform_if_needed()] == [OURS, OURS]


@pytest.mark.parametrize("name", ["cuda", "cpu"])
def test_stands_aside_for_a_gpu_or_a_real_cpu_build(machine, name):
    machine.builtin[name] = lambda: "vllm.platforms.Theirs"
    assert platform_if_needed() is None


def test_stands_aside_for_a_device_that_only_torch_sees(machine, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert platform_if_needed() is None


def test_stands_aside_for_another_plugin_unless_it_is_disabled(machine):
    machine.plugins["vendor"] = lambda: "vendor.Platform"
    assert platform_if_needed() is None
    machine.vllm.envs.VLLM_PLUGINS = ["corex", "corex_cpu"]
    assert platform_if_needed() == OURS


def test_stands_aside_under_an_older_vllm_or_none(machine, monkeypatch):
    del machine.vllm.platforms.Platform.uses_standalone_cpu_model_runner
    assert platform_if_needed() is None
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert platform_if_needed() is None


def test_importing_is_cheap():
    code = f"import sys, {detection.__name__}; print({{'torch', 'vllm'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
