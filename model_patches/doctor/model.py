"""A model's weight shapes and paths, by the rules that the engine runs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from corex_ops.support import why_no_kernels
from model_patches import flags, path_table, sites
from model_patches.doctor import config as configs
from model_patches.doctor.config import Config, ConfigError
from model_patches.doctor.findings import Findings
from model_patches.doctor.shapes import require_split, weight_shapes
from model_patches.doctor.vllm_copies import loads_plugin
from model_patches.paths import PATHS, InvarianceError
from model_patches.quantization.formats import UnsupportedVariant
from model_patches.quantization.plan import Plan
from model_patches.rules.model import model_reasons
from model_patches.rules.versions import why_not_beside

TOKEN_COUNTS = (1, 16, 2048)


def check_model(
    model: str,
    ranks: int,
    dtype: str,
    device: torch.device,
    vllm: dict[str, Any],
    findings: Findings,
) -> dict[str, Any]:
    report: dict[str, Any] = {
        "name": model,
        "source": None,
        "ranks": ranks,
        "device": str(device),
        "dtype": None,
        "quantization": None,
        "layers": None,
        "weight_shapes": None,
        "stays_on_vllm": [],
        "paths": [],
    }
    try:
        config = configs.read(model, findings)
        report |= {"source": config.source, "quantization": config.quantization}
        if reason := configs.why_not_served(config):
            findings.warning(reason, "Nothing to mend: the plugin leaves this model to vLLM")
            return report | {"stays_on_vllm": [reason]}
        text = configs.text_entries(config, findings)
        require_split(text, ranks)
    except ConfigError as error:
        findings.fault(*error.args)
        return report

    dtype = _automatic_dtype(config, device) if dtype == "auto" else dtype
    on_gpu, types = device.type == "cuda", text["layer_types"]
    reasons = list(_set_up_reasons(vllm, device))
    plan, own = _plan(config, text, ranks, findings)
    own += model_reasons(SimpleNamespace(**text))
    if own:
        findings.warning(
            f"every layer stays vLLM's own: {'; '.join(own)}",
            "Nothing to mend: the model runs as it does without the plugin",
        )
    if config.quantization and (own or reasons) and not on_gpu:
        findings.warning(
            f"vLLM has no CPU kernels for {config.quantization} weights, and no GPU is visible",
            "Serve this checkpoint on a GPU, or an unquantized one here",
        )
    if on_gpu and ranks > torch.cuda.device_count():
        findings.warning(
            f"--tp is {ranks}, and this machine shows {torch.cuda.device_count()} GPUs",
            "Use fewer ranks, or more machines",
        )
    report |= {
        "dtype": dtype,
        "layers": {kind: types.count(kind) for kind in dict.fromkeys(types)},
        "weight_shapes": weight_shapes(text, ranks),
        "stays_on_vllm": reasons + own,
    }
    if not report["stays_on_vllm"]:
        on_rank = sites.model_in_engine(text, ranks, device, getattr(torch, dtype), plan=plan)
        order = list(PATHS)
        try:
            rows = _paths(on_rank, findings)
            report["paths"] = sorted(rows, key=lambda row: order.index(row["layer"]))
        except InvarianceError as error:
            findings.fault(str(error), "Remove the cause, or unset VLLM_BATCH_INVARIANT")
    return report


def _plan(
    config: Config, text: dict[str, Any], ranks: int, findings: Findings
) -> tuple[Plan | None, list[str]]:
    """How our layers hold a quantized model, or why they cannot."""
    if not (section := config.quantization_config):
        return None, []
    try:
        return Plan(section, text, ranks, tensors=config.tensor_names()), []
    except UnsupportedVariant as variant:
        reason = str(variant)
    if reason.endswith("act-order"):
        findings.warning(
            "vLLM has no kernels for act-order either, and refuses such a checkpoint",
            "Quantize the model without act-order, or with a static one",
        )
    with suppress(UnsupportedVariant):
        Plan(section, text)
        findings.warning(
            f"--tp {ranks} cuts the blocks that share a scale, which vLLM may refuse too",
            "Use fewer ranks, or --enable-expert-parallel",
        )
    return None, [reason]


def _automatic_dtype(config: Config, device: torch.device) -> str:
    """vLLM runs a float32 checkpoint in half precision, and bfloat16 from Ampere on."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "float16" if is_old or config.entry("dtype", "torch_dtype") == "float16" else "bfloat16"


def _set_up_reasons(vllm: dict[str, Any], device: torch.device) -> Iterator[str]:
    """What keeps our layers out of this machine's engine, whatever the model."""
    if not flags._USE_COREX:
        yield "VLLM_USE_COREX is off"
    if vllm["imported"] and not loads_plugin(vllm):
        yield "vLLM does not load the plugin"
    if (copy := vllm["imported"]) and (
        reason := why_not_beside(Path(copy["folder"]), copy["version"])
    ):
        yield reason
    if device.type == "cuda" and (reason := why_no_kernels(device)):
        yield reason


def _paths(model: sites.ModelOnRank, findings: Findings) -> Iterator[dict[str, Any]]:
    # That no kernel runs at all is a fault already.
    known = why_no_kernels(model.projections.device)
    for tokens in TOKEN_COUNTS:
        for choice in path_table.choices(model, tokens):
            for miss in choice.passed:
                if miss.is_fallback and miss.reason != known:
                    variable = flags.FLAGS[miss.path.flags[0]].variable
                    findings.fallback(
                        f"{choice.layer} falls back from {miss.path.name}: {miss.reason}",
                        f"The answer stays right. To make it a choice, set {variable}=0",
                    )
            yield {
                "layer": choice.layer,
                "tokens": tokens,
                "path": choice.name,
                "passed_over": [
                    {"path": miss.path.name, "reason": miss.reason, "is_fallback": miss.is_fallback}
                    for miss in choice.passed
                ],
            }
