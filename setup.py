"""Compiles kernels/ into corex_ops/libcorex.so with ninja. docs/install.md lists the settings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))  # pip runs this file without its folder on the path.

from kernel_build.framework import find_framework  # noqa: E402
from kernel_build.gpu_compiler import find_gpu_compiler  # noqa: E402
from kernel_build.ninja_file import write_ninja_file  # noqa: E402


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        framework = find_framework()
        has_gpu_tensors = framework.gpu_libraries is not None
        gpu = find_gpu_compiler() if has_gpu_tensors else None
        cause = "with no GPU to build for, or no nvcc" if has_gpu_tensors else "for this framework"
        what = f"for {' '.join(gpu.archs)}" if gpu else f"the CPU kernels alone, {cause}"
        print(f"corex-ops: building {what}", file=sys.stderr)
        folder = Path(os.environ.get("COREX_BUILD_DIR") or ROOT / "build" / "kernels").resolve()
        folder.mkdir(parents=True, exist_ok=True)
        write_ninja_file(folder, framework, gpu)
        search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        ninja = shutil.which("ninja", path=search)
        if ninja is None:
            sys.exit("corex-ops needs ninja to build: pip install ninja")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([ninja, "-C", str(folder), *jobs], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Writing into it would crash a process that has it loaded.
        shutil.copy(folder / "libcorex.so", target)


class WheelForEveryPython(bdist_wheel):
    """The library uses no Python C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("corex_ops.libcorex", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForEveryPython},
)
