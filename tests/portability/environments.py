"""Environments other than the tests' own. What cannot be made is a failure, never a skip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("COREX_COMPAT_DIR") or ROOT / "build" / "compat")  # kept between runs
UV = Path(sys.executable).with_name("uv")
_NOT_INHERITED = ("PYTHONPATH", "VIRTUAL_ENV", "COREX_LIBRARY", "COREX_BUILD_DIR", "PYTEST_")


def run(*command, cwd=None, check=True, **variables):
    """The command's output, with its errors in between."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd or FOLDER,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0 or not check, f"{command} failed:\n{done.stdout[-6000:]}"
    return done.stdout


def from_conda_forge(name, *packages):
    prefix = FOLDER / name
    if not (prefix / "ready").exists():
        assert shutil.which("micromamba"), f"micromamba is needed, to fetch {', '.join(packages)}"
        shutil.rmtree(prefix, ignore_errors=True)
        channel = "--override-channels", "--channel=conda-forge"
        run("micromamba", "create", "--yes", "--quiet", f"--prefix={prefix}", *channel, *packages)
        (prefix / "ready").touch()
    return prefix


class Environment:
    """A new virtual environment. uv links the files from its cache, so that takes seconds."""

    def __init__(self, folder, *packages, python=sys.executable):
        self.bin = folder / "bin"
        self.python = self.bin / "python"
        run(UV, "venv", "--quiet", "--clear", f"--python={python}", folder)
        self.install(*packages)

    def pip(self, command, *arguments, **variables):
        return run(UV, "pip", command, f"--python={self.python}", *arguments, **variables)

    def install(self, *arguments, **variables):
        self.pip("install", *arguments, **variables)

    def build_ours(self, name):
        """From the checkout, against the framework that is installed here."""
        variables = {"COREX_CUDA_ARCHS": "none", "COREX_BUILD_DIR": FOLDER / f"{name}-kernels"}
        self.install("--no-deps", "--no-build-isolation", "--no-cache", ROOT, **variables)


def build_library(name, python=sys.executable, **variables):
    """Through setup.py, with no install. Gives the file, and the commands that made it."""
    folder = FOLDER / f"{name}-kernels"
    build = python, "setup.py", "build_ext", f"--build-lib={folder}"
    run(*build, cwd=ROOT, COREX_BUILD_DIR=folder, **{"COREX_CUDA_ARCHS": ""} | variables)
    commands = run(Path(sys.executable).with_name("ninja"), "-C", folder, "-t", "commands")
    return folder / "libcorex.so", commands.splitlines()
