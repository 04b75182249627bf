import pytest

from tests.portability.environments import FOLDER, Environment, from_conda_forge

collect_ignore = ["in_torch21"]


@pytest.fixture(scope="session", autouse=True)
def folder():
    FOLDER.mkdir(parents=True, exist_ok=True)


@pytest.fixture(scope="session")
def like_corex():
    """Python 3.10, torch 2.1 and no Triton, with corex-ops built there."""
    python = from_conda_forge("python", "python=3.10") / "bin" / "python"
    tools = "setuptools>=77", "ninja", "pytest", "hypothesis"
    environment = Environment(FOLDER / "torch21", "torch==2.1.0", "numpy<2", *tools, python=python)
    environment.pip("uninstall", "triton")
    environment.build_ours("torch21")
    return environment
