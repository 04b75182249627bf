"""Compiles kernels/ into corex_ops/libcorex.so with ninja. docs/install.md lists the settings."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
KERNELS = ROOT / "kernels"
DEFAULT_ARCHS = "7.5 8.0 9.0 10.0 12.0+PTX"
STABLE_ABI_TARGET = "0x020B000000000000"  # torch 2.11


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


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


def escaped(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def rule(name: str, *command: object, tail: str) -> str:
    words = shlex.join(map(str, command)).replace("$", "$$")
    headers = "" if name == "link" else "  depfile = $out.d\n  deps = gcc\n"
    return f"rule {name}\n  command = {words} {tail}\n  description = {name} $out\n{headers}"


def ninja_file(nvcc: Path | None) -> str:
    """A family's .cpp file is a portable kernel and is built for both devices."""
    (torch,) = package_folders("torch")
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    archs = cuda_archs(nvcc) if nvcc else []
    common = ["-std=c++17", "-O3", f"-I{KERNELS}", *(["-DCOREX_WITH_CUDA"] if nvcc else [])]
    # Contraction would change the roundings that the reductions promise to the bit.
    host = [*cxx, *common, "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ffp-contract=off"]
    host += ["-fno-math-errno", "-fno-strict-aliasing", "-Wall", "-Wextra"]
    binding = [*host, "-O1", "-isystem", torch / "include", f'-DCOREX_ARCHS="{" ".join(archs)}"']
    binding.append(f"-DTORCH_TARGET_VERSION={STABLE_ABI_TARGET}")
    compile_tail = "-MD -MF $out.d -c $in -o $out"
    text = rule("cpu", *host, tail=compile_tail) + rule("binding", *binding, tail=compile_tail)

    bindings = sorted(KERNELS.glob("bindings/*.cpp"))
    host_sources = sorted(set(KERNELS.glob("*/*.cpp")) - set(bindings))
    jobs = [("binding", source) for source in bindings]
    jobs += [("cpu", source) for source in host_sources]
    linker, libraries = [*cxx], [f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"]
    if nvcc:
        cuda = [nvcc, *common, *gencode_flags(archs), "-x", "cu", "--extended-lambda", "-lineinfo"]
        cuda += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
        text += rule("cuda", *cuda, tail=compile_tail)
        portable = [source for source in host_sources if not source.stem.endswith("_cpu")]
        jobs += [("cuda", source) for source in [*portable, *sorted(KERNELS.glob("*/*.cu"))]]
        # nvcc links the CUDA runtime statically, so the library also loads where there is none.
        linker = [str(nvcc), "-Wno-deprecated-gpu-targets", f"-L{nvcc.parent.parent / 'lib'}"]
    link_tail = "-shared $in " + shlex.join(libraries).replace("$", "$$") + " -o $out"
    text += rule("link", *linker, tail=link_tail)

    objects = []
    for kind, source in jobs:
        objects.append(f"{kind}/{source.parent.name}_{source.stem}.o")
        text += f"build {objects[-1]}: {kind} {escaped(source)}\n"
    return text + f"build libcorex.so: link {' '.join(objects)}\n"


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        if nvcc is None:
            print("corex-ops: building the CPU kernels alone, without nvcc", file=sys.stderr)
        folder = Path(os.environ.get("COREX_BUILD_DIR") or ROOT / "build" / "kernels")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(nvcc))
        search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        ninja = shutil.which("ninja", path=search)
        if ninja is None:
            sys.exit("corex-ops needs ninja to build: pip install ninja")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([ninja, "-C", str(folder), *jobs], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "libcorex.so", target)


class WheelForEveryPython(bdist_wheel):
    """The library uses no Python C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("corex_ops.libcorex", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForEveryPython},
)
