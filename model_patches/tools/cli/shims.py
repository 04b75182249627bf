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


def run(args: argparse.Namespace) -> int:
    from corex_ops.compat import MODULES

    # An unset shell variable must not come to mean the real vLLM.
    if args.folder == "":
        raise CommandError("VLLM_DIR is empty; name a folder, or leave the argument out")
    folder = Path(args.folder).absolute() if args.folder else _imported_vllm()
    try:
        moved = getattr(shims, args.action)(folder, MODULES)
    except OSError as error:
        raise CommandError(
            f"cannot change {folder}: {error}. Nothing is lost: mend that and run this again, "
            "or run `corex-ops shims remove`"
        ) from error
    if args.action == "install":
        print(f"Wrote {len(MODULES)} shims. To undo it: corex-ops shims remove {folder}")
    else:
        print(f"{'There are no shims in' if moved is None else 'Removed the shims from'} {folder}")
    verb = f"set aside in {shims.STORE}" if args.action == "install" else "back in place"
    for file in moved or ():
        print(f"  {verb}: {file.relative_to(folder)}")
    return 0
