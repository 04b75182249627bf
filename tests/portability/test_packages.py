"""The sdist, the wheel and a git URL, each in a new environment outside the checkout."""

import shutil
import zipfile

import pytest

from tests.portability.environments import ROOT, UV, Environment, from_conda_forge, run

pytestmark = pytest.mark.compat

# A GPU's kernels take many minutes to compile, and change nothing in the packaging.
BUILD = {"COREX_CUDA_ARCHS": "none"}


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    return tmp_path_factory.mktemp("packages")


@pytest.fixture(scope="module")
def sources(outside):
    """From a repository of the working tree's files. The wheel is built from the sdist."""
    repository = outside / "repository"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).split():
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in ["init"], ["add", "."], [*author, "commit", "--message=Files"]:
        run("git", *command, cwd=repository)
    run(UV, "build", "--out-dir", outside / "dist", repository, **BUILD)
    (wheel,), (sdist,) = (list(outside.glob(f"dist/*.{end}")) for end in ("whl", "tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{repository}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_vllm_finds_the_plugin_and_serves(outside, sources, source):
    environment = Environment(outside / "environment", "vllm==0.36.0")
    before = set(environment.pip("freeze").splitlines())
    environment.install(sources[source], **BUILD)
    (added,) = before ^ set(environment.pip("freeze").splitlines())
    assert added.startswith("corex-ops")
    # All three lie at one path, and so share vLLM's bytecode.
    variables = {"PYTHONPYCACHEPREFIX": outside / "bytecode", "VLLM_COREX_STRICT": 1}
    output = run(environment.bin / "corex-ops", "demo", cwd=outside, **variables)
    assert "corex.fused_moe" in output and "Agreement with transformers" in output


def test_one_wheel_serves_another_python_and_the_oldest_torch(outside, sources):
    assert "-py3-none-" in sources["wheel"].name
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert {"corex_ops/py.typed", "model_patches/py.typed", "corex_ops/libcorex.so"} <= set(names)
    python = from_conda_forge("python", "python=3.10") / "bin" / "python"
    environment = Environment(outside / "oldest", "torch==2.11.0", python=python)
    environment.install(sources["wheel"])
    assert "torch==2.11.0" in environment.pip("freeze")
    run(environment.bin / "corex-ops", "doctor", cwd=outside)
