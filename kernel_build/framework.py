"""What the bindings need of the framework that they are built for."""

import importlib.util
from pathlib import Path

STABLE_ABI_TARGET = "0x020B000000000000"  # torch 2.11


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def binding_flags() -> list[str]:
    (torch,) = package_folders("torch")
    return ["-isystem", str(torch / "include"), f"-DTORCH_TARGET_VERSION={STABLE_ABI_TARGET}"]


def framework_libraries() -> list[str]:
    (torch,) = package_folders("torch")
    return [f"-L{torch / 'lib'}", "-ltorch_cpu"]
