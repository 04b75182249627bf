"""Finds the compiler for the GPU, and the chips to compile for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from kernel_build.framework import package_folders

DEFAULT_ARCHS = "7.5 8.0 8.9 9.0 10.0 12.0+PTX"


def find_nvcc() -> Path | None:
    if os.environ.get("COREX_CUDA_ARCHS") == "none":
        return None
    candidates = []
    if home := os.environ.get("CUDA_HOME"):
        candidates.append(Path(home, "bin", "nvcc"))
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path))
    for folder in package_folders("nvidia"):
        candidates += sorted(folder.glob("cu*/bin/nvcc"), reverse=True)
    return next((nvcc for nvcc in candidates if nvcc.is_file()), None)


def cuda_archs(nvcc: Path) -> list[str]:
    """The chips asked for, or the default ones that this nvcc knows."""
    if asked := os.environ.get("COREX_CUDA_ARCHS", "").replace(";", " ").split():
        for arch in asked:
            if not re.fullmatch(r"\d+\.\d(\+PTX)?", arch):
                sys.exit(f"COREX_CUDA_ARCHS holds {arch!r}; expected such as 9.0, 9.0+PTX or none")
        return asked
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return [arch for arch in DEFAULT_ARCHS.split() if f"sm_{arch_number(arch)}" in known]


def arch_number(arch: str) -> str:
    return arch.removesuffix("+PTX").replace(".", "")


def gencode_flags(archs: list[str]) -> list[str]:
    flags = []
    for arch in archs:
        number = arch_number(arch)
        # Hopper's wgmma is in a variant of its own, whose code runs on no later chip.
        exact = "90a" if number == "90" else number
        flags.append(f"-gencode=arch=compute_{exact},code=sm_{exact}")
        if arch.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags
