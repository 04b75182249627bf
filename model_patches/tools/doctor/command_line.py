"""Judges the arguments of `vllm serve` by the engine's own rules, in a process of its own."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from safetensors import SafetensorError, safe_open
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from model_patches.dispatch.model import another_architecture, is_served
from model_patches.quantization.stored import CheckpointError
from model_patches.tools.doctor import model as reports
from model_patches.tools.doctor.findings import Findings

_READS_FILES = ("auto", "hf", "safetensors")
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "U8": "uint8"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "I8": "int8"}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def _parse(words: list[str]) -> argparse.Namespace:
    parser, command = _Parser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *words])
    args.model = args.model_tag or args.model
    command.validate(args)
    return args


def _require_files(folder: Path) -> None:
    if not any(file.suffix in (".safetensors", ".bin", ".pt") for file in folder.iterdir()):
        raise CheckpointError(f"{folder} holds no weights. Add them, or use --load-format dummy")
    for file in folder.glob("*.safetensors"):
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise CheckpointError(f"{file} is damaged or cut short: {error}") from error


def _check_files(config: VllmConfig) -> None:
    """From the headers of the checkpoint's safetensors files, if it has any."""
    from model_patches.engine.quantization.planning import runs_vision_tower
    from model_patches.engine.qwen3_5.loading import inventory_of
    from model_patches.loading.manifest import key_of, part_of

    model, drafts, inventory = config.model_config, config.speculative_config, inventory_of(config)
    if inventory is None or config.load_config.load_format not in _READS_FILES:
        return
    if Path(model.model).is_dir():
        _require_files(Path(model.model))
    if not (tensors := get_safetensors_params_metadata(model.model, revision=model.revision)):
        return
    is_read = {
        "lm_head": model.runner_type != "pooling" and not model.hf_text_config.tie_word_embeddings,
        "visual": runs_vision_tower(model),
        "mtp": drafts and drafts.method == "mtp" and drafts.model == model.model,
    }
    parts = {part for part in inventory.parts() if is_read.get(part, True)}
    for name, header in tensors.items():
        if part_of(key_of(name)) in parts:
            inventory.add(
                name, tuple(header["shape"]), _DTYPES.get(header["dtype"], header["dtype"])
            )
    inventory.require_whole(parts)


class CommandLine:
    def __init__(self, _: str, options: dict[str, Any]) -> None:
        self._words = options["words"]

    def judge(self) -> dict[str, Any]:
        """The model's report and the findings, or else why vLLM does not take the arguments."""
        try:
            args = _parse(self._words)
        except (argparse.ArgumentError, OSError, TypeError, ValueError) as error:
            return {"wrong_arguments": str(error)}
        engine = AsyncEngineArgs.from_cli_args(args)
        config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
        findings = Findings()
        with set_current_vllm_config(config):
            return {"model": _report(config, findings), "findings": findings}


def _report(config: VllmConfig, findings: Findings) -> dict[str, Any]:
    from model_patches.engine import verdict

    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    report = reports.blank_report(model.model, ranks, config.device_config.device)
    report |= {"dtype": str(model.dtype).removeprefix("torch."), "quantization": model.quantization}
    if not is_served(model.architecture):
        return report | {"stays_on_vllm": [another_architecture(model.architecture)]}
    _check_files(config)
    found = verdict.judge(config)
    report |= reports.sizes_report(model.hf_text_config.to_dict(), ranks)
    if found.reasons:
        if not found.is_fallback:
            reports.warn_of_stock_layers(found.reasons, findings)
        return report | {"stays_on_vllm": found.reasons}
    if found.quantized:
        reports.warn_of_plan(found.quantized.plan, ranks, findings)
    paths = reports.paths_report(verdict.sites_of(config, found.quantized), findings)
    return report | {
        "in_part": verdict.left_to_vllm(config, found.quantized) + verdict.shortfalls(config),
        "paths": paths,
    }
