"""Which CUDA compiler and which chips the build takes. Scripts stand for nvcc and nvidia-smi."""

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


ALL = "7.5 8.0 8.9 9.0 10.0 12.0+PTX"


@pytest.mark.parametrize(
    ("asked", "listed", "built"),
    [
        ("", "9.0\n8.6\n9.0", "8.6 9.0"),
        ("native", "9.0", "9.0"),
        ("", None, ALL),
        ("", "NVIDIA-SMI has failed", ALL),
        ("native", None, None),
        ("native", "6.1", None),
        ("all", "9.0", ALL),
        ("8.9", "9.0", "8.9"),
        ("", "13.0\n12.0", "12.0+PTX"),
        ("", "10.3", "10.0+PTX"),
    ],
)
def test_the_chips_to_build_for(tmp_path, monkeypatch, asked, listed, built):
    nvcc = "release 12.8 sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"
    for name, says in {"nvcc": nvcc, "nvidia-smi": listed}.items():
        if says:
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{says}'\n")
            (tmp_path / name).chmod(0o755)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COREX_CUDA_ARCHS", asked)
    found = gpu_compiler.find_gpu_compiler()
    assert (found and " ".join(found.archs)) == built
    if found:
        assert ("-gencode=arch=compute_90a,code=sm_90a" in found.compile) == ("9.0" in built)


def test_a_wheel_for_all_chips_needs_nvcc(find):
    with pytest.raises(SystemExit, match="all chips needs nvcc"):
        find("all")
