"""Puts small modules into vLLM's folder that stand for ours, and takes them out again.

A record is written before anything moves, and each later step is one rename or unlink. So the
record and the files together always say what is left to undo, wherever a run was cut short.
"""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from model_patches.tools.errors import CommandError

STORE = ".corex-ops-shims"  # holds the record, and the files that were set aside
_RECORD, _DRAFT, _CACHE = "record.json", "draft", "__pycache__"
_HEADER = "# Written by `corex-ops shims install`. `corex-ops shims remove` takes it away.\n"


class Record(NamedTuple):
    shims: dict[str, str]  # each module's name, and the text of its shim
    set_aside: list[str]  # relative to the folder
    had_cache: bool


def is_shim(file: Path) -> bool:
    return (
        file.suffix == ".py" and file.is_file() and file.read_bytes().startswith(_HEADER.encode())
    )


def install(folder: Path, names: Iterable[str]) -> Record:
    """Writes a shim for each of `names`, first undoing any earlier install."""
    with _locked(folder):
        _undo(folder)
        shims = {name: _shim(name) for name in names}
        in_the_way = [file for name in shims for file in _files_of(folder, name)]
        record = Record(
            shims,
            [str(file.relative_to(folder)) for file in in_the_way],
            os.path.lexists(folder / _CACHE),
        )
        store = folder / STORE
        store.mkdir()
        _write(store, store / _RECORD, json.dumps(record._asdict(), indent=2))
        for file in in_the_way:
            file.rename(store / file.name)
        for name, text in shims.items():
            _write(store, folder / f"{name}.py", text)
        return record


def remove(folder: Path) -> Record | None:
    """Puts the folder back as it was. Returns what had been installed, if anything."""
    with _locked(folder):
        return _undo(folder)


def _shim(name: str) -> str:
    return (
        f"{_HEADER}import importlib\nimport sys\n\n"
        f'sys.modules[__name__] = importlib.import_module("corex_ops.compat.{name}")\n'
    )


def _bytecode_of(folder: Path, name: str) -> list[Path]:
    return sorted((folder / _CACHE).glob(f"{name}.*.pyc"))


def _files_of(folder: Path, name: str) -> list[Path]:
    """All that any Python could import under this name."""
    modules = [
        file
        for file in sorted(folder.iterdir())
        if file.name.partition(".")[0] == name and file.suffix in ("", ".so", ".py", ".pyc")
    ]
    return modules + _bytecode_of(folder, name)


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


def _write(store: Path, target: Path, text: str) -> None:
    """The file appears whole or not at all."""
    draft = store / _DRAFT
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.chmod(0o644)  # The server may run as another user.
    draft.rename(target)


def _read_record(store: Path) -> Record | None:
    try:
        return Record(**json.loads((store / _RECORD).read_bytes()))
    except FileNotFoundError:
        if all(file.name == _DRAFT for file in store.iterdir()):
            return None
        problem = "is missing"
    except (ValueError, TypeError) as error:
        problem = f"is damaged ({error})"
    raise CommandError(
        f"{store / _RECORD} {problem}. Delete the shims, move the other files of {store} back "
        "(bytecode into __pycache__), and delete that folder"
    )


def _undo(folder: Path) -> Record | None:
    store = folder / STORE
    if not store.exists():
        return None
    record = _read_record(store)
    if record:
        known = {_RECORD, _DRAFT, *(Path(path).name for path in record.set_aside)}
        if strays := sorted(str(file) for file in store.iterdir() if file.name not in known):
            raise CommandError(
                f"{', '.join(strays)} is not the shims' to delete. Move it out of {STORE}, and "
                "run this again"
            )
        _restore(folder, record)
    (store / _DRAFT).unlink(missing_ok=True)
    (store / _RECORD).unlink(missing_ok=True)
    store.rmdir()
    return record


def _restore(folder: Path, record: Record) -> None:
    store = folder / STORE
    originals = [folder / path for path in record.set_aside]
    away = [file for file in originals if os.path.lexists(store / file.name)]
    at_home = set(originals) - set(away)

    ours = []
    for name, text in record.shims.items():
        shim = folder / f"{name}.py"
        if shim not in at_home and is_shim(shim):
            if shim.read_bytes() != text.encode():
                raise CommandError(f"{shim} was edited. Move it elsewhere, and run this again")
            ours.append(shim)
        ours += [file for file in _bytecode_of(folder, name) if file not in at_home]
    if taken := [file for file in away if os.path.lexists(file) and file not in ours]:
        raise CommandError(
            f"since the install, something else has written {', '.join(map(str, taken))}, whose "
            f"earlier version is in {store}. Move one of the two elsewhere, and run this again"
        )

    for file in ours:
        file.unlink()
    for file in away:
        file.parent.mkdir(exist_ok=True)  # Caches get cleared.
        (store / file.name).rename(file)
    cache = folder / _CACHE
    if not record.had_cache and cache.is_dir():
        for file in cache.glob("*.pyc"):
            file.unlink()
        if not any(cache.iterdir()):
            cache.rmdir()
