"""The instruction sets for which the CPU's vector kernels are compiled."""

import platform
import subprocess

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def instruction_sets(cxx: list[str]) -> dict[str, list[str]]:
    """Each one's flags. kernels/cpu/instruction_sets_cpu.cpp asks the CPU for the same features."""
    if platform.machine() != "x86_64":
        return {}
    sets = {"avx2": _AVX2, "avx512": _AVX512}
    probe = [*cxx, "-mavx512bf16", "-fsyntax-only", "-x", "c++", "-"]
    source = 'bool has() { return __builtin_cpu_supports("avx512bf16"); }'
    if subprocess.run(probe, input=source, text=True, capture_output=True).returncode == 0:
        sets["avx512_bf16"] = [*_AVX512, "-mavx512bf16"]
    return sets
