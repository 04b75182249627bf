"""Which of several CUDA compilers the build takes. Each is a script that tells its release."""

import pytest

from kernel_build import gpu_compiler


@pytest.fixture
def find(tmp_path, monkeypatch):
    def find(archs="", **releases):
        """By place: CUDA_HOME, PATH and NVIDIA's wheel."""
        folders = {"home": "home", "path": "path", "wheel": "nvidia/cu13"}
        for place, release in releases.items():
            nvcc = tmp_path / folders[place] / "bin" / "nvcc"
            nvcc.parent.mkdir(parents=True)
            nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V'\n")
            nvcc.chmod(0o755 if release else 0o644)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
        monkeypatch.setenv("COREX_CUDA_ARCHS", archs)
        monkeypatch.setattr(gpu_compiler, "package_folders", lambda name: [tmp_path / name])
        found = gpu_compiler.find_gpu_compiler()
        return found and next(p for p, f in folders.items() if found.root == tmp_path / f)

    return find


@pytest.mark.parametrize(
    ("archs", "releases", "taken"),
    [
        ("", {"path": "12.4", "wheel": "13.0"}, "wheel"),
        ("9.0", {"home": "12.6", "path": "11.8", "wheel": "13.0"}, "wheel"),
        ("9.0", {"home": None, "path": "12.10", "wheel": "13.0"}, "path"),
        ("8.9", {"home": "12.6", "wheel": "13.0"}, "home"),
        ("", {}, None),
    ],
)
def test_an_old_nvcc_is_passed_over(find, archs, releases, taken):
    assert find(archs, **releases) == taken


def test_with_only_an_old_nvcc_the_build_says_what_it_needs(find, capsys):
    with pytest.raises(SystemExit, match=r"need nvcc 12\.8 or later.*COREX_CUDA_ARCHS=none"):
        find(path="12.4")
    assert "which is 12.4" in capsys.readouterr().err
