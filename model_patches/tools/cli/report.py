"""`corex-ops report`: accuracy and speed on this machine, as one file to attach to an issue."""

import argparse
import io
import json
import os
import re
import shlex
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from math import prod
from pathlib import Path

from model_patches import checkpoints
from model_patches.dispatch.config import ConfigError
from model_patches.tools.cli import arguments
from model_patches.tools.errors import CommandError, progress

Parse = Callable[[list[str]], argparse.Namespace]

_MODELS = ["35B-A3B-FP8", "27B-Int4"]
_PERIOD = 4  # layers, of which one attends
_SHARE_FOR_WEIGHTS = 0.5  # of the GPU's memory
_FLOAT32_MEMORY = 30 << 30  # for four layers of the default models, and their vocabulary
_BYTES = {"fp8": 1.0, "gptq": 0.6, "modelopt": 0.7}  # of a weight, roughly
_ROWS = ["--batches=1,4,16", "--prompts=512,2048", "--rows=decode=1,sampled"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = f"checkpoints, or sizes for random weights; default: {' '.join(_MODELS)}"
    parser.add_argument("models", nargs="*", metavar="MODEL", default=_MODELS, help=models)
    parser.add_argument("--output", type=Path, default=Path("corex-ops-report.md"), metavar="FILE")
    arguments.add_shared(parser, "--dtype", "--engine-args")


def layers_that_fit(size: str, memory: int) -> int:
    from model_patches.shapes import weight_shapes

    text = checkpoints.text_config(size)
    counts = {name: prod(shape) for name, shape in weight_shapes(text, 1).items()}
    layer = sum(n for name, n in counts.items() if name.startswith(("linear_attn.", "mlp.")))
    each = _BYTES.get(text.get("quantization_config", {}).get("quant_method"), 2)
    room = _SHARE_FOR_WEIGHTS * memory - 2 * 2 * counts["lm_head.weight"]
    return min(max(int(room / (layer * each)) // _PERIOD, 1) * _PERIOD, text["num_hidden_layers"])


def _commands(args: argparse.Namespace) -> Iterator[list[str]]:
    import torch

    gpu = arguments.has_gpu()
    # This process holds a CUDA context, and the card may drive a display.
    options = ({"gpu_memory_utilization": 0.8} if gpu else {}) | args.engine_args
    shared = [f"--dtype={args.dtype}", f"--engine-args={json.dumps(options)}"]
    memory = torch.cuda.get_device_properties(0).total_memory if gpu else 0
    for model in args.models:
        checked, timed = [], []
        if arguments.is_size(model):
            checked, timed = ([f"--layers={n}"] for n in (_PERIOD, layers_that_fit(model, memory)))
        checked += ["--against=both"] * gpu
        checked += ["--transformers-on=cpu"] * (memory < _FLOAT32_MEMORY)
        yield ["verify", model, *checked, "--batches=1,4,16", *shared]
        yield ["bench", "model", model, *timed, *_ROWS, *shared]


def _outcome(parse: Parse, words: list[str]) -> tuple[int, str]:
    """The command's exit status, and what it prints. One that fails costs only its own section."""
    with redirect_stdout(io.StringIO()) as printed:
        args = parse(words)
        try:
            status = args.run(args)
        except (CommandError, ConfigError) as error:
            print(error)
            status = 2
        except Exception:  # such as a lack of memory while it writes a checkpoint
            print(traceback.format_exc())
            status = 2
    return status, printed.getvalue()


def section(title: str, text: str) -> str:
    """Markdown that shows `text` as it is, but for the user's home folder."""
    text = re.sub(rf"{re.escape(str(Path.home()).rstrip('/') or '~')}(?![\w.-])", "~", text.strip())
    fence = "`" * (1 + max(map(len, re.findall("`+", f"{text} ``"))))
    return f"\n## {title}\n\n{fence}\n{text}\n{fence}\n"


def _set_up() -> str:
    from model_patches.tools.doctor.report import examine

    found = examine()
    lines = [row["name"] for row in found["devices"]]
    lines += [", ".join(f"{name} {number}" for name, number in found["versions"].items())]
    lines += [f"{f['variable']}={f['text']}" for f in found["flags"] if f["text"]]
    return "\n".join([*lines, f"By default: {found['verdict']}", *found["reasons"]])


def run(args: argparse.Namespace) -> int:
    arguments.require_our_layers()
    for model in args.models:
        if not arguments.is_size(model):
            arguments.read_config(model)
    try:
        file = args.output.open("x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise CommandError(f"cannot write {args.output}: {error.strerror}") from error
    worst = 0
    with file:
        file.write("# corex-ops report\n" + section("Set-up", _set_up()))
        os.environ["VLLM_COREX_ANY_GPU"] = "1"  # A report may show that the default is wrong.
        for words in _commands(args):
            progress(command := shlex.join(["corex-ops", *words]))
            status, printed = _outcome(args.parse, words)
            title = "Accuracy" if words[0] == "verify" else "Speed"
            file.write(section(title + " (failed)" * bool(status), f"$ {command}\n{printed}"))
            worst = max(worst, status)
    print(f"Wrote {args.output}. Read it, and attach it to an issue.")
    return worst
