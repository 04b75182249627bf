"""setup.py beside a CoreX install, whose compiler is an ordinary clang 16 in CUDA mode here."""

import shutil
from pathlib import Path

import pytest

from tests.portability.environments import FOLDER, ROOT, build_library, from_conda_forge, run

pytestmark = pytest.mark.compat

CUDA = "cuda-nvcc-tools", "cuda-nvcc-dev_linux-64", "cuda-cudart-dev", "libcurand-dev"


@pytest.fixture(scope="module")
def home():
    clang = from_conda_forge("clang", "clangxx=16") / "bin" / "clang++"
    cuda = from_conda_forge("cuda", *CUDA, "cuda-version=12.1")
    home, files = FOLDER / "corex-3.2.3", cuda / "targets" / "x86_64-linux"
    shutil.rmtree(home, ignore_errors=True)
    (home / "bin").mkdir(parents=True)
    links = {"include": files / "include", "lib64": files / "lib", "nvvm": cuda / "nvvm"}
    links |= {f"bin/{tool}": cuda / "bin" / tool for tool in ("ptxas", "fatbinary", "nvcc")}
    for name, target in links.items():
        (home / name).symlink_to(target)
    flags = "-Wno-unknown-cuda-version --gcc-toolchain=/usr --sysroot=/"  # the C++ library of c++
    script = f'#!/usr/bin/env bash\nexec {clang} {flags} "${{@/=ivcore10/=sm_60}}"\n'
    (home / "bin" / "clang++").write_text(script)
    (home / "bin" / "clang++").chmod(0o755)
    return home


@pytest.fixture(scope="module")
def built(home, like_corex):
    return build_library("corex", like_corex.python, CUDA_HOME=home)


def test_its_clang_gets_its_flags_and_the_portable_kernels(home, built):
    *compiles, link = [line.split() for line in built[1] if line.startswith(f"{home}/bin/clang++")]
    flags = {"-std=c++17", f"--cuda-path={home}", "--cuda-gpu-arch=ivcore10"}
    flags |= {"--no-cuda-version-check", "-D_GLIBCXX_USE_CXX11_ABI=0"}
    assert all(flags <= set(words) for words in compiles)
    assert {"-lcudart", "-lc10_cuda"} <= set(link) and "nvcc" not in " ".join(built[1])

    sources = {Path(words[words.index("-c") + 1]).name for words in compiles}
    on_host = "bindings", "cpu", "planner"
    shared = {file for file in ROOT.glob("kernels/*/*.cpp") if file.parent.name not in on_host}
    portable = {f"{file.stem}.cu" for file in shared if not file.stem.endswith("_cpu")}
    assert sources == portable | {"device.cu", "portable_only.cu"}


def test_the_library_loads_and_holds_gpu_code(like_corex, built):
    code = (
        "import torch, corex_ops\n"
        "print(corex_ops._library.CUDA_ARCHS, corex_ops.linear(x := torch.ones(1, 3), [x]))"
    )
    assert "('ivcore10',) tensor([[3.]])" in run(
        like_corex.python, "-c", code, COREX_LIBRARY=built[0]
    )
    assert ".nv_fatbin" in run("readelf", "--sections", "--wide", built[0])
