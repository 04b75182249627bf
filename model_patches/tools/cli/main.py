"""Parses the command line. The commands import torch only once they run."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from model_patches.dispatch.config import ConfigError
from model_patches.tools.compare.child import exit_on_signals
from model_patches.tools.errors import CommandError

# Each has a module of its name, with `add_arguments` and `run`.
_COMMANDS = {
    "doctor": "check the set-up, and show a model's paths",
    "verify": "check the plugin's results on a checkpoint",
    "report": "check and time this machine, and write a file to attach to an issue",
    "demo": "serve a model and send it a chat request",
    "shims": "put the corex_* modules into vLLM's folder",
    "bench model": "time the plugin beside stock vLLM or transformers",
    "bench ops": "time each op beside torch and vLLM's kernel",
    "bench chart": "draw the JSON of bench model, or of a sweep",
    "bench docs": "rewrite the manual's figures from docs/results",
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="corex-ops", description="Faster Qwen3.5 in vLLM.")
    parser.add_argument("--version", action="version", version=version("corex-ops"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench = commands.add_parser("bench", help="measure speed")
    groups = {"": commands, "bench": bench.add_subparsers(required=True, metavar="WHAT")}
    for words, meaning in _COMMANDS.items():
        group, _, name = words.rpartition(" ")
        module = import_module(f"model_patches.tools.cli.{words.replace(' ', '_')}")
        module.add_arguments(command := groups[group].add_parser(name, help=meaning))
        command.set_defaults(run=module.run)
    parser.set_defaults(argv=argv, parse=_parse)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 for success, 1 for a check that failed, and 2 if the command could not run."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except (CommandError, ConfigError) as error:
        print(f"corex-ops: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception:  # Python's own status would read as a failed check.
        traceback.print_exc()
        return 2


def program() -> None:
    exit_on_signals()
    sys.exit(main())


if __name__ == "__main__":
    program()
