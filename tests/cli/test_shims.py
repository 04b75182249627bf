"""Every folder here is a temporary one."""

import fcntl
import itertools
import os
import py_compile
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from corex_ops.compat import MODULES
from model_patches.tools import shims
from model_patches.tools.cli.main import main
from model_patches.tools.errors import CommandError

ROOT = Path(__file__).parents[2]
NAMES = (
    "ix_unified_bridge",
    "ix_full_bridge",
    "corex_gdn_qk_map",
    "corex_gdn_gated_norm",
    "corex_moe_exact_reduce",
)
BRIDGE = "ix_unified_bridge.cpython-310-x86_64-linux-gnu.so"


@pytest.fixture
def bare(tmp_path):
    folder = tmp_path / "site" / "vllm"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text('__version__ = "0.6.3"\n')
    return folder


@pytest.fixture
def vendor(bare):
    """A deployment with a module in each form that Python imports, and some bystanders."""
    for name, mode in ((BRIDGE, 0o755), ("ix_unified_bridge.so", 0o440), ("_C.abi3.so", 0o755)):
        (bare / name).write_bytes(os.urandom(64))
        (bare / name).chmod(mode)
    os.link(bare / BRIDGE, bare / "hard_link")
    (bare / "ix_full_bridge.so").symlink_to("_C.abi3.so")
    (bare / "ix_full_bridge.abi3.so").symlink_to("../gone.so")
    (bare / "ix_full_bridge.cpp").write_text("// source\n")
    (bare / "corex_gdn_qk_map_v2.so").write_bytes(b"another module")
    (bare / "corex_gdn_qk_map.py").write_text("VENDOR = True\n")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(bare / "corex_gdn_qk_map.py", invalidation_mode=unchecked)
    (bare / "corex_gdn_gated_norm").mkdir()
    (bare / "corex_gdn_gated_norm" / "__init__.py").write_text("VENDOR = True\n")
    return bare


def snapshot(folder):
    def describe(path):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return status.st_mode
        content = os.readlink(path) if path.is_symlink() else path.read_bytes()
        return status.st_mode, status.st_ino, status.st_nlink, status.st_mtime_ns, content

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def compile_shims(folder):
    for file in filter(shims.is_shim, folder.iterdir()):
        py_compile.compile(file)


def python(code, folder, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(folder.parent), str(ROOT)])} | variables
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


GIVES_OURS = """
import importlib, corex_ops, vllm
from vllm import ix_unified_bridge
from vllm.ix_full_bridge import rms_norm
assert ix_unified_bridge is corex_ops.ix_unified_bridge
for name in corex_ops.compat.MODULES:
    module = importlib.import_module(f"vllm.{name}")
    assert module is getattr(vllm, name) is getattr(corex_ops, name), name
    assert module.__spec__.name == f"corex_ops.compat.{name}"
"""


@pytest.mark.parametrize("kind", ["bare", "vendor"])
def test_a_bare_import_gives_our_modules_and_remove_leaves_no_trace(kind, request, capsys):
    folder = request.getfixturevalue(kind)
    py_compile.compile(folder / "__init__.py")
    before = snapshot(folder)
    assert main(["shims", "install", str(folder)]) == 0
    assert f"Wrote {len(MODULES)} shims" in capsys.readouterr().out
    python(GIVES_OURS, folder)
    assert list(folder.glob("__pycache__/ix_unified_bridge.*.pyc"))
    assert main(["shims", "remove", str(folder)]) == 0
    assert snapshot(folder) == before


def test_install_deletes_nothing_and_moves_only_what_is_in_the_way(vendor):
    before = snapshot(vendor)
    shims.install(vendor, NAMES)
    after = snapshot(vendor)
    assert all(entry in after.values() for entry in before.values())
    for name in ("_C.abi3.so", "ix_full_bridge.cpp", "corex_gdn_qk_map_v2.so", "hard_link"):
        assert after[name] == before[name]


def test_installing_or_removing_twice_is_the_same_as_once(vendor):
    before = snapshot(vendor)
    moved = shims.install(vendor, NAMES)
    assert moved == shims.install(vendor, NAMES) and {*moved} == {*shims.remove(vendor, NAMES)}
    assert shims.remove(vendor, NAMES) is None
    assert snapshot(vendor) == before


class Killed(BaseException):
    pass


def is_killed_at(step, action, monkeypatch):
    """Runs `action`, and from its `step`th change to the disk on, lets no change through."""
    steps = itertools.count()

    def guarded(original):
        def change(*args, **kwargs):
            if next(steps) >= step:
                raise Killed
            return original(*args, **kwargs)

        return change

    with monkeypatch.context() as patch:
        for name in ("mkdir", "rmdir", "rename", "unlink", "chmod"):
            patch.setattr(Path, name, guarded(getattr(Path, name)))
        patch.setattr(os, "fsync", guarded(lambda _: None))
        try:
            action()
        except Killed:
            return True
    return False


@pytest.mark.parametrize("kind", ["bare", "vendor"])
@pytest.mark.parametrize("victim", ["install", "install again", "remove"])
@pytest.mark.parametrize("then_install", [False, True])
def test_an_interruption_at_any_step_loses_nothing(
    kind, victim, then_install, request, monkeypatch
):
    folder = request.getfixturevalue(kind)
    before = snapshot(folder)

    def action():
        return shims.remove(folder, NAMES) if victim == "remove" else shims.install(folder, NAMES)

    for step in itertools.count():
        if victim != "install":
            shims.install(folder, NAMES)
            compile_shims(folder)
        killed = is_killed_at(step, action, monkeypatch)
        compile_shims(folder)
        if then_install:
            shims.install(folder, NAMES)
            assert all(shims.is_shim(folder / f"{name}.py") for name in NAMES)
            assert not list(folder.glob("ix_*.so"))
        shims.remove(folder, NAMES)
        assert snapshot(folder) == before, step
        if not killed:
            break
    assert step > 2 * len(NAMES)


@pytest.mark.parametrize("name", [BRIDGE, "corex_gdn_qk_map.py"])
@pytest.mark.parametrize("action", ["install", "remove"])
def test_a_file_written_since_the_install_is_never_overwritten(vendor, name, action, capsys):
    shims.install(vendor, NAMES)
    (vendor / name).write_bytes(b"a newer build")
    before = snapshot(vendor)
    assert main(["shims", action, str(vendor)]) == 2
    assert name in capsys.readouterr().err
    assert snapshot(vendor) == before


def test_a_new_file_stays_and_the_next_install_sets_it_aside(bare):
    shims.install(bare, NAMES)
    (bare / BRIDGE).write_bytes(b"new")
    assert shims.install(bare, NAMES) == [bare / BRIDGE]
    shims.remove(bare, NAMES)
    assert sorted(snapshot(bare)) == ["__init__.py", BRIDGE]


def test_an_edited_shim_is_kept(bare):
    shims.install(bare, NAMES)
    with (bare / "corex_moe_exact_reduce.py").open("a") as shim:
        shim.write("MINE = 1\n")
    with pytest.raises(CommandError, match=r"exact_reduce\.py was edited"):
        shims.remove(bare, NAMES)
    assert "MINE" in (bare / "corex_moe_exact_reduce.py").read_text()


def test_bytecode_comes_back_after_the_cache_was_cleared(vendor):
    before = snapshot(vendor)
    shims.install(vendor, NAMES)
    shutil.rmtree(vendor / "__pycache__")
    shims.remove(vendor, NAMES)
    assert snapshot(vendor) == before


def test_an_earlier_versions_install_is_undone(vendor):
    before = snapshot(vendor)
    shims.install(vendor, NAMES)
    (vendor / shims.STORE / "record.json").write_text("{}")
    shims.remove(vendor, NAMES)
    assert snapshot(vendor) == before


def test_two_runs_do_not_interleave(bare):
    handle = os.open(bare, os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    with pytest.raises(CommandError, match="another"):
        shims.install(bare, NAMES)
    os.close(handle)


def test_a_folder_that_is_not_vllm_is_refused(bare, capsys):
    before = snapshot(bare.parent)
    assert main(["shims", "install", str(bare.parent)]) == 2
    assert f"did you mean {bare}?" in capsys.readouterr().err
    assert main(["shims", "install", str(bare / "missing")]) == 2
    assert "no __init__.py" in capsys.readouterr().err
    assert snapshot(bare.parent) == before


def test_a_folder_that_cannot_be_written_gives_a_message(bare, monkeypatch, capsys):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert main(["shims", "install", str(bare)]) == 2
    assert "Permission denied" in capsys.readouterr().err


def test_the_default_folder_is_the_one_that_python_imports(bare, monkeypatch):
    from model_patches.tools.cli import shims as command

    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.syspath_prepend(bare.parent)
    assert command._imported_vllm() == bare  # before anything is written
    assert main(["shims", "install", ""]) == 2
    assert main(["shims", "install"]) == 0
    assert shims.is_shim(bare / "ix_full_bridge.py")


def test_the_plugin_gives_the_names_lazily_and_writes_nothing(vendor):
    (vendor / "envs.py").write_text("environment_variables = {}\n")
    (vendor / "corex_other.py").write_text("VENDOR = True\n")
    before = snapshot(vendor)
    code = """
import sys, vllm
from model_patches.plugin import register
vllm.__version__ = "0.99.0"
register()
finders = len(sys.meta_path)
register()
assert len(sys.meta_path) == finders and "corex_ops" not in sys.modules
from vllm.corex_other import VENDOR
"""
    python(code + GIVES_OURS, vendor, PYTHONDONTWRITEBYTECODE="1")
    assert snapshot(vendor) == before


@pytest.mark.parametrize("enabled", ["1", "0"])
def test_on_an_old_vllm_the_names_follow_the_main_flag(vendor, enabled):
    (vendor / "envs.py").write_text("environment_variables = {}\n")
    code = f"""
from model_patches.plugin import register
register()
from vllm import corex_gdn_qk_map
assert hasattr(corex_gdn_qk_map, "VENDOR") != {enabled}
"""
    python(code, vendor, VLLM_USE_COREX=enabled)


@pytest.mark.parametrize("command", ["remove", "install"])
def test_a_stray_file_in_the_store_changes_nothing_until_it_is_moved(vendor, capsys, command):
    original = snapshot(vendor)
    shims.install(vendor, NAMES)
    stray = vendor / shims.STORE / ".DS_Store"
    stray.write_text("someone's")
    before = snapshot(vendor)
    assert main(["shims", command, str(vendor)]) == 2
    assert str(stray) in capsys.readouterr().err and snapshot(vendor) == before
    stray.unlink()
    assert main(["shims", "remove", str(vendor)]) == 0 and snapshot(vendor) == original
