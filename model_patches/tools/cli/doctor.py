"""`corex-ops doctor`: what is installed, what would run, and what to mend."""

import argparse
import json

from model_patches.tools.cli import arguments
from model_patches.tools.errors import CommandError

_DEFAULT_SIZE = "35B-A3B"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="DIR_OR_NAME",
        help="a checkpoint's folder, config file or hub name, or a size such as 35B-A3B",
    )
    parser.add_argument(
        "--tp", type=arguments.positive, metavar="N", help="tensor-parallel ranks; default: 1"
    )
    arguments.add_shared(parser, "--dtype", "--json")
    parser.add_argument(
        "--gpu", metavar="CAPABILITY", help="answer for a card that is not here, such as 8.9"
    )
    parser.add_argument(
        "serve",
        nargs="*",
        metavar="-- ARGUMENT",
        help="those of `vllm serve`, to judge that command",
    )


def run(args: argparse.Namespace) -> int:
    if args.model is None and (args.tp or args.dtype != "auto"):
        raise CommandError("--tp and --dtype describe a model, so they need --model")
    if args.gpu and args.serve:
        raise CommandError("vLLM judges a command line only for the GPU that is here; use --model")
    words = args.serve
    for program in "vllm", "serve":  # People paste the whole command.
        words = words[1:] if words[:1] == [program] else words
    if args.serve and args.model is not None:
        raise CommandError("give --model or the arguments of `vllm serve`, not both")
    if args.serve and not words:
        raise CommandError("the arguments of `vllm serve` name no model")
    from model_patches.tools.doctor.report import Model, examine
    from model_patches.tools.doctor.text import render

    name = _DEFAULT_SIZE if args.gpu and args.model is None else args.model
    model = None if name is None else Model(name, args.tp or 1, args.dtype, args.gpu)
    report = examine(model or words)
    print(json.dumps(report, indent=2) if args.json else render(report))
    return 0 if report["ok"] else 1
