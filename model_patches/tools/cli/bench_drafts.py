"""The drafts of `bench model`: their options, and a random drafter for a method that needs one."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from model_patches.tools.compare.workloads import MOST_TOKENS_A_STEP
from model_patches.tools.errors import CommandError, progress

_RANDOM = "dflash", "eagle3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    counts = "drafts a step, with an engine for each. With 0, as in 0 3 7, shows their break-even"
    add("--drafts", type=int, nargs="+", default=[0], metavar="N", help=counts)
    add("--drafter", choices=("mtp", *_RANDOM), default="mtp", help="default: the model's MTP head")
    add("--drafter-model", metavar="MODEL", help="its checkpoint; default: random weights")
    add("--acceptance", type=float, default=3, help="tokens a step with drafts; default: 3")


def check(args: argparse.Namespace) -> None:
    if min(args.drafts) < 0 or args.acceptance < 1:
        raise CommandError("--drafts must be at least 0, and --acceptance at least 1")
    if min(args.acceptance, max(args.drafts) + 1) > MOST_TOKENS_A_STEP:
        raise CommandError(f"--acceptance must be at most {MOST_TOKENS_A_STEP}")
    if (args.drafter != "mtp" or args.drafter_model) and not max(args.drafts):
        raise CommandError("a drafter needs a count of drafts, as in --drafts 0 7")


@contextmanager
def drafter(args: argparse.Namespace, target: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The part of vLLM's `speculative_config` that names it. `target` is the text config."""
    # Even beside a target of dummy weights, under which all drafts would be alike.
    from_files = {"method": args.drafter, "draft_load_config": {"load_format": "auto"}}
    if args.drafter_model:
        yield from_files | {"model": args.drafter_model}
    elif args.drafter in _RANDOM:
        from model_patches.checkpoints.drafters import drafter_config, write_random_drafter

        progress(f"Writing a {args.drafter} drafter of random weights")
        with tempfile.TemporaryDirectory(prefix="corex-ops-") as folder:
            write_random_drafter(folder, drafter_config(args.drafter, target))
            yield from_files | {"model": folder}
    else:
        yield {"method": args.drafter}


def synthetic(drafts: int, acceptance: float) -> dict[str, Any]:
    """Random prompts accept almost no draft by themselves."""
    return {
        "num_speculative_tokens": drafts,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": min(acceptance, drafts + 1),
    }
