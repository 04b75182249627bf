"""`corex-ops shims`: the modules as files in vLLM's folder, for code that loads no plugin."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from model_patches.tools import shims
from model_patches.tools.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = "install: write the shims, and set aside files of their names. remove: undo that"
    parser.add_argument("action", choices=("install", "remove"), help=actions)
    where = "the vllm package's folder; default: the one that this Python imports"
    parser.add_argument("folder", nargs="?", metavar="VLLM_DIR", help=where)


def _imported_vllm() -> Path:
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise CommandError("this Python finds no vLLM; name its folder as VLLM_DIR")
    return Path(spec.origin).parent


def install(folder: Path) -> None:
    from corex_ops.compat import MODULES

    record = shims.install(folder, MODULES)
    print(f"Wrote {len(record.shims)} shims into {folder}")
    for path in record.set_aside:
        print(f"  set aside in {shims.STORE}: {path}")
    print(f"To undo it: corex-ops shims remove {folder}")


def remove(folder: Path) -> None:
    record = shims.remove(folder)
    print(f"Removed the shims from {folder}" if record else f"There are no shims in {folder}")
    for path in record.set_aside if record else ():
        print(f"  back in place: {path}")


def run(args: argparse.Namespace) -> int:
    # An unset shell variable must not come to mean the real vLLM.
    if args.folder == "":
        raise CommandError("VLLM_DIR is empty; name a folder, or leave the argument out")
    folder = Path(args.folder).absolute() if args.folder else _imported_vllm()
    try:
        (install if args.action == "install" else remove)(folder)
    except OSError as error:
        raise CommandError(
            f"cannot change {folder}: {error}. Nothing is lost: mend that and run this again, "
            "or run `corex-ops shims remove`"
        ) from error
    return 0
