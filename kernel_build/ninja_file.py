"""Writes the build's commands for ninja."""

import os
import re
import shlex
from pathlib import Path

from kernel_build.cpu_targets import instruction_sets
from kernel_build.framework import binding_flags, framework_libraries
from kernel_build.gpu_compiler import cuda_archs, gencode_flags

KERNELS = Path(__file__).resolve().parent.parent / "kernels"


def escaped(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def rule(name: str, *command: object, tail: str) -> str:
    words = shlex.join(map(str, command)).replace("$", "$$")
    headers = "" if name == "link" else "  depfile = $out.d\n  deps = gcc\n"
    return f"rule {name}\n  command = {words} {tail}\n  description = {name} $out\n{headers}"


def ninja_file(nvcc: Path | None) -> str:
    """A family's .cpp file is a portable kernel and is built for both devices."""
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    archs = cuda_archs(nvcc) if nvcc else []
    common = ["-std=c++17", "-O3", f"-I{KERNELS}", *(["-DCOREX_WITH_CUDA"] if nvcc else [])]
    # Contraction would change the roundings that the reductions promise to the bit.
    host = [*cxx, *common, "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ffp-contract=off"]
    host += ["-fno-math-errno", "-fno-strict-aliasing", "-Wall", "-Wextra"]
    sets = instruction_sets(cxx)
    host += [f"-DCOREX_WITH_{name.upper()}" for name in sets]
    binding = [*host, "-O1", *binding_flags(), f'-DCOREX_ARCHS="{" ".join(archs)}"']
    compile_tail = "-MD -MF $out.d -c $in -o $out"
    text = rule("cpu", *host, tail=compile_tail) + rule("binding", *binding, tail=compile_tail)

    bindings = sorted(KERNELS.glob("bindings/*.cpp"))
    for_each_set = sorted(KERNELS.glob("*/*_isa.cpp"))
    host_sources = sorted(set(KERNELS.glob("*/*.cpp")) - {*bindings, *for_each_set})
    jobs = [("binding", source) for source in bindings]
    jobs += [("cpu", source) for source in host_sources]
    for name, flags in sets.items():
        text += rule(name, *host, *flags, f"-DCOREX_ISA_KERNELS={name}_kernels", tail=compile_tail)
        jobs += [(name, source) for source in for_each_set]
    linker, libraries = [*cxx], [*framework_libraries(), "-ldl"]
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
