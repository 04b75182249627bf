"""`corex-ops shims`: the modules as files in vLLM's folder, for code that loads no plugin."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from model_patches.tools import shims
from model_patches.tools.cli.arguments import CommandError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("shims", help="put the corex_* modules into vLLM's folder")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for action, meaning in (
        (install, "write the shims, and set aside the files of the same names"),
        (remove, "put the folder back as it was"),
    ):
        command = actions.add_parser(action.__name__, help=meaning)
        command.add_argument(
            "folder",
            nargs="?",
            metavar="VLLM_DIR",
            help="the vllm package's folder; default: the one that this Python imports",
        )
        command.set_defaults(run=run, action=action)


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
        args.action(folder)
    except shims.ShimError as error:
        raise CommandError(str(error)) from error
    except OSError as error:
        raise CommandError(
            f"cannot change {folder}: {error}. Nothing is lost: mend that and run this again, "
            "or run `corex-ops shims remove`"
        ) from error
    return 0
