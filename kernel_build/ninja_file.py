"""Writes the build's commands for ninja. A source's name says what it is compiled for."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from kernel_build.framework import Framework
from kernel_build.gpu_compiler import GpuCompiler

KERNELS = Path(__file__).resolve().parent.parent / "kernels"
_PORTABLE_ONLY = KERNELS / "corex" / "portable_only.cu"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def _instruction_sets(cxx: list[str]) -> dict[str, list[str]]:
    """Each one's flags. kernels/cpu/instruction_sets_cpu.cpp asks the CPU for the same features."""
    if not subprocess.check_output([*cxx, "-dumpmachine"], text=True).startswith("x86_64"):
        return {}
    sets = {"avx2": _AVX2, "avx512": _AVX512}
    probe = [*cxx, "-mavx512bf16", "-fsyntax-only", "-x", "c++", "-"]
    source = 'bool has() { return __builtin_cpu_supports("avx512bf16"); }'
    if subprocess.run(probe, input=source, text=True, capture_output=True).returncode == 0:
        sets["avx512_bf16"] = [*_AVX512, "-mavx512bf16"]
    return sets


def _escaped(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def _words(command: list[str]) -> str:
    return shlex.join(command).replace("$", "$$")


def _compile(name: str, command: list[str], sources: list[Path]) -> tuple[str, list[str]]:
    """A rule and its uses, and the objects that they make."""
    text = f"rule {name}\n  command = {_words(command)} -MD -MF $out.d -c $in -o $out\n"
    text += f"  description = {name} $out\n  depfile = $out.d\n  deps = gcc\n"
    objects = [f"{name}/{source.parent.name}_{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        text += f"build {target}: {name} {_escaped(source)}\n"
    return text, objects


def _as_cuda(source: Path, folder: Path) -> Path:
    """CoreX's clang is known to pick its language by a file's ending."""
    wrapper, text = folder / source.parent.name / f"{source.stem}.cu", f'#include "{source}"\n'
    if not wrapper.is_file() or wrapper.read_text() != text:
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(text)
    return wrapper


def _gpu_sources(gpu: GpuCompiler, portable: list[Path], folder: Path) -> list[Path]:
    if gpu.is_corex:
        wrappers = [_as_cuda(source, folder) for source in portable]
        return [*wrappers, KERNELS / "common" / "device.cu", _PORTABLE_ONLY]
    return [*sorted(set(KERNELS.glob("*/*.cu")) - {_PORTABLE_ONLY}), *portable]


def write_ninja_file(folder: Path, framework: Framework, gpu: GpuCompiler | None) -> None:
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    sets = _instruction_sets(cxx)
    common = ["-std=c++17", "-O3", f"-I{KERNELS}", *framework.abi_flags]
    # Contraction would change the roundings that the reductions promise to the bit.
    host = [*cxx, *common, "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ffp-contract=off"]
    host += ["-fno-math-errno", "-fno-strict-aliasing", "-Wall", "-Wextra"]
    host += [f"-DCOREX_WITH_{name.upper()}" for name in sets]
    binding = [*host, "-O1", *framework.binding_flags, f"-DCOREX_HOST_{framework.host.upper()}"]
    binding += [f'-DCOREX_ARCHS="{" ".join(gpu.archs if gpu else [])}"']

    others = sorted(set(KERNELS.glob("*/*.cpp")) - set(KERNELS.glob("bindings/*")))
    bindings = [s for s in sorted(KERNELS.glob("bindings/*.cpp")) if not s.stem.startswith("host_")]
    bindings.append(KERNELS / "bindings" / f"host_{framework.host}.cpp")
    for_each_set = [source for source in others if source.stem.endswith("_isa")]
    on_cpu = [source for source in others if source not in for_each_set]
    host_only = [s for s in on_cpu if s.stem.endswith("_cpu") or s.parent.name == "planner"]
    portable = [source for source in on_cpu if source not in host_only]

    link, libraries, rules = cxx, [*framework.libraries, "-ldl"], []
    if gpu:
        binding += ["-DCOREX_WITH_CUDA", "-idirafter", str(gpu.root / "include")]
        link, libraries = gpu.link, libraries + gpu.libraries + (framework.gpu_libraries or [])
        rules.append(_compile("cuda", gpu.compile + common, _gpu_sources(gpu, portable, folder)))
    rules += [_compile("binding", binding, bindings), _compile("cpu", host, on_cpu)]
    for name, flags in sets.items():
        command = [*host, *flags, f"-DCOREX_ISA_KERNELS={name}_kernels"]
        rules.append(_compile(name, command, for_each_set))

    text = "".join(rule for rule, _ in rules)
    text += f"rule link\n  command = {_words(link)} -shared $in {_words(libraries)} -o $out\n"
    text += "  description = link $out\n"
    objects = [target for _, targets in rules for target in targets]
    (folder / "build.ninja").write_text(text + f"build libcorex.so: link {' '.join(objects)}\n")
