"""What the bindings need of the framework that they are built for."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

STABLE_ABI_TARGET = "0x020B000000000000"  # torch 2.11


class Framework(NamedTuple):
    host: str  # names a pair of kernels/bindings/host_* files
    binding_flags: list[str]
    libraries: list[str]
    abi_flags: list[str]  # for every source, since they share std::string
    gpu_libraries: list[str] | None  # None: its tensors cannot be on a GPU


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def _headers(*folders: Path) -> list[str]:
    return [word for folder in folders for word in ("-isystem", str(folder))]


def _torch(folder: Path) -> Framework:
    version: dict[str, str] = {}
    exec((folder / "version.py").read_text(), version)  # Importing torch takes seconds.
    release = tuple(map(int, version["__version__"].split(".")[:2]))
    headers, libraries = _headers(folder / "include"), [f"-L{folder / 'lib'}", "-ltorch_cpu"]
    if release >= (2, 11):
        target = f"-DTORCH_TARGET_VERSION={STABLE_ABI_TARGET}"
        return Framework("stable", [*headers, target], libraries, [], [])
    if release < (2, 1):
        sys.exit(f"corex-ops needs torch 2.1 or later, not {version['__version__']}")
    if "clang" in os.environ.get("CXX", ""):
        sys.exit(
            "Before torch 2.11, CXX must be GCC: clang's OpenMP needs a runtime that torch lacks"
        )
    new_abi = importlib.import_module("torch").compiled_with_cxx11_abi()
    # at::parallel_for is inline OpenMP. Its runtime is not linked, so that torch's own serves.
    return Framework(
        "classic",
        [*headers, "-fopenmp"],
        [*libraries, "-lc10"],
        [f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}"],
        ["-lc10_cuda"] if (folder / "lib" / "libc10_cuda.so").exists() else None,
    )


def _paddle(folder: Path) -> Framework:
    include = folder / "include"
    headers = _headers(include, include / "third_party", include / "paddle/phi/api/include/compat")
    libraries = [f"-L{folder / 'libs'}", "-lphi", "-lphi_core", "-lcommon", "-fopenmp"]
    return Framework("paddle", [*headers, "-fopenmp"], libraries, [], None)


def find_framework() -> Framework:
    """The one that COREX_FRAMEWORK names, or else the first that is installed."""
    known = {"torch": _torch, "paddle": _paddle}
    asked = os.environ.get("COREX_FRAMEWORK")
    if asked and asked not in known:
        sys.exit(f"COREX_FRAMEWORK is {asked!r}; expected torch or paddle")
    for name in [asked] if asked else known:
        if folders := package_folders(name):
            return known[name](folders[0])
    sys.exit(f"corex-ops finds no {asked or 'torch'} to build against; see docs/install.md")
