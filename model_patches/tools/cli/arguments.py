"""The arguments that several commands take, and the model and set-up that they name."""

import argparse
import json
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from model_patches import checkpoints
from model_patches.dispatch.config import require_split
from model_patches.tools.errors import CommandError, progress

SIZE_NAMES = ", ".join(checkpoints.SIZES)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")] if text else []


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")
    return value


_SHARED: dict[str, dict[str, Any]] = {
    "model": {"help": f"a checkpoint's folder or hub name, or random weights: {SIZE_NAMES}"},
    "--layers": {"type": positive, "help": "cut random weights to this many layers"},
    "--dtype": {"choices": ("auto", "bfloat16", "float16", "float32"), "default": "auto"},
    "--engine-args": {"type": json_object, "default": {}, "metavar": "JSON", "help": "of vllm.LLM"},
    "--json": {"action": "store_true", "help": "print the report as JSON"},
}


def add_shared(parser: argparse.ArgumentParser, *names: str) -> None:
    """By default all that describe an engine."""
    for name in names or _SHARED:
        parser.add_argument(name, **_SHARED[name])


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def provenance(args: argparse.Namespace) -> dict[str, Any]:
    """What a report says of its own making, so that the manual can quote it."""
    import torch

    cores = len(os.sched_getaffinity(0))
    packages = "corex-ops", *["vllm"] * bool(find_spec("vllm")), "torch"
    return {
        "commands": [shlex.join(["corex-ops", *args.argv])],
        "device": torch.cuda.get_device_name() if has_gpu() else f"CPU, {cores} cores",
        "versions": {name: version(name) for name in packages},
    }


def is_size(model: str) -> bool:
    return model.lower() in map(str.lower, checkpoints.SIZES) and not Path(model).exists()


def require_our_layers() -> dict[str, str]:
    """Refuses a set-up that keeps them out. With the result, an engine refuses the rest."""
    if find_spec("vllm") is None:
        raise CommandError("this command needs vLLM: pip install 'corex-ops[vllm]'")
    from model_patches.tools.doctor.findings import Findings
    from model_patches.tools.doctor.vllm_copies import check_vllm, why_plugin_stays_out

    try:
        reasons = why_plugin_stays_out(check_vllm(Findings()))
    except ValueError as error:  # of a flag
        raise CommandError(str(error)) from error
    if reasons:
        raise CommandError(f"our layers would not run: {'; '.join(reasons)}")
    return {"VLLM_COREX_REQUIRED": "1"}


def ops_that_ran(paths_taken: list[Any]) -> list[str]:
    """From every rank's count. With none, the run says nothing about the plugin."""
    if ops := {path for rank in paths_taken for _, path, _ in rank if path.startswith("corex.")}:
        return sorted(ops)
    raise CommandError("none of our ops ran; `corex-ops doctor --model` shows why")


def read_config(model: str) -> Any:
    """The transformers config of a checkpoint that the plugin serves."""
    from model_patches.tools.doctor import config as configs
    from model_patches.tools.doctor.findings import Findings

    is_hub_name = model.count("/") == 1 and model[0] not in "/." and not Path(model).exists()
    if not is_hub_name and not Path(model, "config.json").is_file():
        raise CommandError(f"{model} is no folder with a config.json, nor one of {SIZE_NAMES}")
    config = configs.read_by_transformers(model)
    text = config.get_text_config()
    if text.model_type not in ("qwen3_5_moe_text", "qwen3_5_text"):
        raise CommandError(f"{model} is of type {config.model_type}; the plugin serves Qwen3.5")
    configs.text_entries(configs.Config(model, config.to_dict(), text.to_dict()), Findings())
    return config


@contextmanager
def model_folder(
    model: str, layers: int | None, *, weights: bool = True, ranks: int | None = None
) -> Iterator[str]:
    """The checkpoint itself, or a temporary one of random weights for a size's name."""
    if not is_size(model):
        if layers or ranks:
            option = "--layers" if layers else "--share-of"
            raise CommandError(f"{option} cuts random weights, and cannot cut a checkpoint")
        read_config(model)
        yield model
        return
    config = checkpoints.text_config(model, **({"num_hidden_layers": layers} if layers else {}))
    if config["num_hidden_layers"] < config["full_attention_interval"]:
        raise CommandError(f"--layers is {layers}; vLLM needs an attention layer, so at least 4")
    if ranks:
        from model_patches.shapes import share_of

        require_split(config, ranks)
        config = share_of(config, ranks)
    with tempfile.TemporaryDirectory(prefix="corex-ops-") as folder:
        if weights:
            import torch

            progress(f"Writing a checkpoint of random weights, of size {model}")
            device = "cuda" if has_gpu() else "cpu"
            checkpoints.write_random_checkpoint(
                folder, config, dtype=torch.bfloat16, fused_experts=True, device=device
            )
            torch.cuda.empty_cache()
        else:
            checkpoints.write_config(folder, config)
        yield folder
