"""What a report says of its own making, so that the manual can quote it."""

import argparse
import os
import shlex
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from model_patches.tools.cli.arguments import has_gpu


def provenance(args: argparse.Namespace) -> dict[str, Any]:
    import torch

    cores = len(os.sched_getaffinity(0))
    packages = "corex-ops", *["vllm"] * bool(find_spec("vllm")), "torch"
    return {
        "commands": [shlex.join(["corex-ops", *args.argv])],
        "device": torch.cuda.get_device_name() if has_gpu() else f"CPU, {cores} cores",
        "versions": {name: version(name) for name in packages},
    }
