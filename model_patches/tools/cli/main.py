"""Parses the command line. The commands import torch only once they run."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version

from model_patches.tools.cli import (
    bench_chart,
    bench_docs,
    bench_model,
    bench_ops,
    demo,
    doctor,
    shims,
    verify,
)
from model_patches.tools.cli.arguments import CommandError
from model_patches.tools.compare.child import exit_on_signals
from model_patches.tools.compare.process import EngineError


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 for success, 1 for a check that failed, and 2 if the command could not run."""
    parser = argparse.ArgumentParser(prog="corex-ops", description="Faster Qwen3.5 in vLLM.")
    parser.add_argument("--version", action="version", version=version("corex-ops"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor.add_parser(commands)
    verify.add_parser(commands)
    bench = commands.add_parser("bench", help="measure speed")
    benchmarks = bench.add_subparsers(required=True, metavar="WHAT")
    bench_model.add_parser(benchmarks)
    bench_ops.add_parser(benchmarks)
    bench_chart.add_parser(benchmarks)
    bench_docs.add_parser(benchmarks)
    demo.add_parser(commands)
    shims.add_parser(commands)
    parser.set_defaults(argv=sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(argv)
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except (CommandError, EngineError) as error:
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
