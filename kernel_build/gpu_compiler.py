"""Finds the compiler for the GPU, and the chips to compile for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from kernel_build.framework import package_folders

ALL_ARCHS = ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0+PTX"]
COREX_ARCH = "ivcore10"
# For cudaGetDriverEntryPointByVersion, and from Hopper on for relaxed mbarrier arrivals.
_OLDEST_NVCC, _OLDEST_NVCC_FOR_HOPPER = (12, 5), (12, 8)


class GpuCompiler(NamedTuple):
    root: Path
    archs: list[str]
    compile: list[str]
    link: list[str]
    libraries: list[str]
    is_corex: bool = False  # which takes the portable kernels alone


def find_gpu_compiler() -> GpuCompiler | None:
    """CoreX comes first, because its installs also hold something called nvcc."""
    asked = os.environ.get("COREX_CUDA_ARCHS", "").replace(";", " ").split()
    if asked == ["none"]:
        return None
    named = [] if asked in (["all"], ["native"]) else asked
    if root := _find_corex():
        return _corex_clang(root, named or [COREX_ARCH])
    present = _present_chips() if asked in ([], ["native"]) else []
    if asked == ["native"] and not present:
        return None
    nvcc = _find_nvcc(named or present)
    if asked == ["all"] and not nvcc:
        sys.exit("corex-ops: a build for all chips needs nvcc. Point CUDA_HOME at one")
    return _nvidia_nvcc(nvcc, named or _archs_for(present, nvcc)) if nvcc else None


def _output_of(*command: str | Path) -> str:
    """Empty if it does not run."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _present_chips() -> list[str]:
    """Of the whole machine: the library outlasts this shell's CUDA_VISIBLE_DEVICES."""
    listed = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    chips = set(re.findall(r"^\d+\.\d$", listed, re.MULTILINE))
    return sorted((chip for chip in chips if float(chip) >= float(ALL_ARCHS[0])), key=float)


def _archs_for(chips: list[str], nvcc: Path) -> list[str]:
    """Without chips, all that nvcc knows. One that it does not know gets an older one's PTX."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    usual = [arch for arch in ALL_ARCHS if f"sm_{_number(arch)}" in known]

    def nearest(chip: str) -> str:
        older = [arch for arch in usual if int(_number(arch)) <= int(_number(chip))]
        return chip if f"sm_{_number(chip)}" in known else older[-1].removesuffix("+PTX") + "+PTX"

    # The chips ascend, so that 12.0+PTX replaces 12.0.
    return list({_number(arch): arch for arch in map(nearest, chips)}.values()) or usual


def _find_corex() -> Path | None:
    if home := os.environ.get("COREX_HOME"):
        if not Path(home, "bin", "clang++").is_file():
            sys.exit(f"COREX_HOME is {home}, which has no bin/clang++")
        return Path(home)
    folders = [Path("/usr/local/corex"), *sorted(Path("/usr/local").glob("corex-*"), reverse=True)]
    if cuda_home := os.environ.get("CUDA_HOME"):
        folders = [Path(cuda_home)] if "corex" in Path(cuda_home).resolve().name else []
    return next((folder for folder in folders if (folder / "bin" / "clang++").is_file()), None)


def _corex_clang(root: Path, archs: list[str]) -> GpuCompiler:
    for arch in archs:
        if not re.fullmatch(r"ivcore\d+", arch):
            sys.exit(f"COREX_CUDA_ARCHS holds {arch!r}; for {root}, expected such as {COREX_ARCH}")
    clang = str(root / "bin" / "clang++")
    flags = [f"--cuda-path={root}", *(f"--cuda-gpu-arch={arch}" for arch in archs)]
    flags += ["--no-cuda-version-check", "-DCOREX_ILUVATAR", "-fPIC", "-fvisibility=hidden"]
    folders = root / "lib64", root / "lib"
    libraries = [word for f in folders if f.is_dir() for word in (f"-L{f}", f"-Wl,-rpath,{f}")]
    return GpuCompiler(root, archs, [clang, *flags], [clang], [*libraries, "-lcudart"], True)


def _find_nvcc(archs: list[str]) -> Path | None:
    """The first that can compile the kernels for `archs`."""
    candidates = []
    if home := os.environ.get("CUDA_HOME"):
        candidates.append(Path(home, "bin", "nvcc"))
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path))
    for folder in package_folders("nvidia"):
        candidates += sorted(folder.glob("cu*/bin/nvcc"), reverse=True)
    is_before_hopper = archs and all(re.fullmatch(r"[78]\.\d(\+PTX)?", arch) for arch in archs)
    oldest = _OLDEST_NVCC if is_before_hopper else _OLDEST_NVCC_FOR_HOPPER
    needed = "the kernels need nvcc {}.{} or later".format(*oldest)
    found = [nvcc for nvcc in dict.fromkeys(candidates) if nvcc.is_file()]
    for nvcc in found:
        version = re.search(r"release (\d+)\.(\d+)", _output_of(nvcc, "--version"))
        if (release := tuple(map(int, version.groups())) if version else ()) >= oldest:
            return nvcc
        state = "is {}.{}".format(*release) if release else "does not run"
        print(f"corex-ops: passing over {nvcc}, which {state}: {needed}", file=sys.stderr)
    if found:
        sys.exit(
            f"corex-ops: {needed}. Point CUDA_HOME at one, let pip fetch it in an isolated build, "
            "or set COREX_CUDA_ARCHS=none for the CPU kernels alone"
        )
    return None


def _nvidia_nvcc(nvcc: Path, archs: list[str]) -> GpuCompiler:
    flags = [flag for arch in archs for flag in _gencode_flags(arch)]
    # Hopper then runs Blackwell's mix, with PDL and TMA but no wgmma. The driver cannot tell.
    flags += ["-DCOREX_WITHOUT_WGMMA"] * ("9.0@9.0" in archs)
    flags += ["-x", "cu", "--extended-lambda", "-lineinfo"]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
    # The one on PATH may be a script that calls it.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True)
    top = re.search(r"\$ TOP=(.+)", plan.stderr)
    root = Path(top[1]).resolve() if top else nvcc.parent.parent
    # nvcc links the CUDA runtime statically, so the library also loads where there is none.
    link = [str(nvcc), "-Wno-deprecated-gpu-targets", f"-L{root / 'lib'}"]
    return GpuCompiler(root, archs, [str(nvcc), *flags], link, [])


def _number(arch: str) -> str:
    return arch.removesuffix("+PTX").replace(".", "")


def _gencode_flags(arch: str) -> list[str]:
    if pair := re.fullmatch(r"(\d+\.\d)@(\d+\.\d)", arch):
        return [f"-gencode=arch=compute_{_number(pair[1])},code=sm_{_number(pair[2])}"]
    if not re.fullmatch(r"\d+\.\d(\+PTX)?", arch):
        expected = "such as 9.0, 9.0+PTX or 8.0@9.0, or one of native, all and none"
        sys.exit(f"COREX_CUDA_ARCHS holds {arch!r}; expected {expected}")
    number = _number(arch)
    # Hopper's wgmma is in a variant of its own, whose code runs on no later chip.
    exact = "90a" if number == "90" else number
    flags = [f"-gencode=arch=compute_{exact},code=sm_{exact}"]
    if arch.endswith("+PTX"):
        flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags
