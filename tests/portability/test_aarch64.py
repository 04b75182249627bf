"""A cross build for a DGX Spark. A GH200 differs only in its GPU code, which is as on x86."""

import re
import shutil
from importlib.metadata import version

import pytest

from tests.portability.environments import FOLDER, UV, build_library, run

pytestmark = pytest.mark.compat

COMPILER = "aarch64-linux-gnu-g++"


@pytest.fixture(scope="module")
def built():
    assert shutil.which(COMPILER), f"{COMPILER} is needed, as in Debian's g++-aarch64-linux-gnu"
    site, platform = FOLDER / "aarch64", "--python-platform=aarch64-manylinux_2_28"
    wheels = [f"nvidia-cuda-{part}==13.0.*" for part in ("runtime", "crt", "cccl", "nvcc")]
    wheels.append(f"torch=={version('torch').partition('+')[0]}")
    run(UV, "pip", "install", "--quiet", "--no-deps", platform, f"--target={site}", *wheels)
    return site, *build_library(
        "aarch64",
        PYTHONPATH=site,
        CXX=COMPILER,
        NVCC_CCBIN=COMPILER,
        NVCC_PREPEND_FLAGS=f"-I{site}/nvidia/cu13/include -L{site}/nvidia/cu13/lib",
        COREX_CUDA_ARCHS="12.1",
    )


def symbols(file, which):
    listed = run("aarch64-linux-gnu-nm", "--dynamic", f"--{which}-only", file)
    return {line.split()[-1] for line in listed.splitlines() if " w " not in line}


def test_the_library_is_for_arm_and_holds_gpu_code(built):
    _, library, commands = built
    assert re.search(r"Machine: +AArch64", run("readelf", "--file-header", library))
    assert ".nv_fatbin" in run("readelf", "--sections", "--wide", library)
    assert not [command for command in commands if "-mavx" in command]


def test_torch_and_the_system_have_all_that_it_needs(built):
    site, library, _ = built
    # Those of the C and C++ libraries carry a version.
    needed = {name for name in symbols(library, "undefined") if "@" not in name}
    assert needed and not needed - symbols(site / "torch/lib/libtorch_cpu.so", "defined")
