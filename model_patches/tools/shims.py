"""Puts small modules into vLLM's folder that stand for ours, and takes them out again.

Each step is one rename or unlink, and a shim exists only while all that had its name is set aside.
So the files themselves say what is left to undo, wherever a run was cut short.
"""

import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from model_patches.tools.errors import CommandError

STORE = ".corex-ops-shims"  # holds the files that were set aside
_DRAFT, _CACHE = "draft", "__pycache__"
_OURS_IN_STORE = _DRAFT, "record.json"  # Earlier versions listed the store's files in the second.
_HEADER = "# Written by `corex-ops shims install`. `corex-ops shims remove` takes it away.\n"


def is_shim(file: Path) -> bool:
    return (
        file.suffix == ".py" and file.is_file() and file.read_bytes().startswith(_HEADER.encode())
    )


def install(folder: Path, names: Collection[str]) -> list[Path]:
    """Writes a shim for each of `names`, first undoing any earlier install. Gives what it moved."""
    with _locked(folder):
        _undo(folder, names)
        store, draft = folder / STORE, folder / STORE / _DRAFT
        store.mkdir()
        in_the_way = [file for file in sorted(folder.iterdir()) if _is_module(file, names)]
        in_the_way += [file for name in names for file in _bytecode_of(folder, name)]
        for file in in_the_way:
            file.rename(store / file.name)
        for name in names:
            with draft.open("wb") as stream:  # A shim appears whole or not at all.
                stream.write(_shim(name))
                stream.flush()
                os.fsync(stream.fileno())
            draft.chmod(0o644)  # The server may run as another user.
            draft.rename(folder / f"{name}.py")
        return in_the_way


def remove(folder: Path, names: Collection[str]) -> list[Path] | None:
    """Puts the folder back as it was. Gives the files that are back, or None if it had no shims."""
    with _locked(folder):
        return _undo(folder, names)


def _shim(name: str) -> bytes:
    return (
        f"{_HEADER}import importlib\nimport sys\n\n"
        f'sys.modules[__name__] = importlib.import_module("corex_ops.compat.{name}")\n'
    ).encode()


def _bytecode_of(folder: Path, name: str) -> list[Path]:
    return sorted((folder / _CACHE).glob(f"{name}.*.pyc"))


def _is_module(file: Path, names: Collection[str]) -> bool:
    """Whether any Python could import it under one of these names."""
    return file.name.partition(".")[0] in names and file.suffix in ("", ".so", ".py", ".pyc")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if not (folder / "__init__.py").is_file():
        inner = folder / "vllm"
        hint = f"did you mean {inner}?" if inner.is_dir() else "it has no __init__.py"
        raise CommandError(f"{folder} is not the folder of the vllm package: {hint}")
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another `corex-ops shims` is at work in {folder}") from None
        except OSError:
            pass  # NFS cannot lock a folder, which is no reason to refuse it.
        yield
    finally:
        os.close(handle)


def _refuse(files: list[Path], problem: str) -> None:
    if files:
        raise CommandError(f"{', '.join(map(str, files))} {problem}, and run this again")


def _undo(folder: Path, names: Collection[str]) -> list[Path] | None:
    store = folder / STORE
    if not store.exists():
        return None
    away = [file for file in sorted(store.iterdir()) if file.name not in _OURS_IN_STORE]
    strays = [file for file in away if not _is_module(file, names)]
    _refuse(strays, f"is not the shims' to delete. Move it out of {STORE}")
    shims = [shim for name in names if is_shim(shim := folder / f"{name}.py")]
    edited = [shim for shim in shims if shim.read_bytes() != _shim(shim.stem)]
    _refuse(edited, "was edited. Move it elsewhere")
    ours = [file for shim in shims for file in (*_bytecode_of(folder, shim.stem), shim)]
    homes = [(folder / _CACHE if file.match("*.*.pyc") else folder) / file.name for file in away]
    taken = [home for home in homes if os.path.lexists(home) and home not in ours]
    _refuse(taken, f"is new, and its earlier version is in {store}. Move one of the two elsewhere")

    for file in *ours, *(store / name for name in _OURS_IN_STORE):
        file.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / _CACHE).rmdir()  # if it held only the shims' bytecode
    for file, home in zip(away, homes, strict=True):
        home.parent.mkdir(exist_ok=True)
        file.rename(home)
    store.rmdir()
    return homes
