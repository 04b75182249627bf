"""A model's weight shapes and paths, by the rules that the engine runs."""

import re
from collections import Counter
from types import SimpleNamespace
from typing import Any

import torch

from corex_ops.support import AbsentGpu, Device, capability_of, why_no_kernels
from model_patches import flags, path_table, sites
from model_patches.dispatch.chips import why_fp4_stays_stock
from model_patches.dispatch.config import ConfigError, require_split
from model_patches.dispatch.model import model_reasons
from model_patches.dispatch.steps import InvarianceError
from model_patches.dispatch.table import PATHS
from model_patches.quantization.dialects import read_format
from model_patches.quantization.plan import Handover, Plan, describe, on_vllms_kernels
from model_patches.shapes import weight_shapes
from model_patches.tools.doctor import config as configs
from model_patches.tools.doctor.config import Config
from model_patches.tools.doctor.findings import Findings

TOKEN_COUNTS = (1, 16, 2048)


def blank_report(name: str, ranks: int, device: Device) -> dict[str, Any]:
    unknown = dict.fromkeys(("source", "dtype", "quantization", "layers", "weight_shapes"))
    empty: dict[str, Any] = {"stays_on_vllm": [], "in_part": [], "paths": []}
    return {"name": name, "ranks": ranks, "device": str(device)} | unknown | empty


def sizes_report(text: dict[str, Any], ranks: int) -> dict[str, Any]:
    return {
        "layers": dict(Counter(text["layer_types"])),
        "weight_shapes": weight_shapes(text, ranks),
    }


def warn_of_stock_layers(reasons: list[str], findings: Findings) -> None:
    if reasons:
        findings.warning(
            f"every layer stays vLLM's own: {'; '.join(reasons)}",
            "Nothing to mend: the model runs as it does without the plugin",
        )


def check_model(
    model: str,
    ranks: int,
    dtype: str,
    device: Device,
    set_up: list[str],
    findings: Findings,
) -> dict[str, Any]:
    """`set_up` has what keeps our layers out of this machine's engine, whatever the model."""
    report = blank_report(model, ranks, device)
    try:
        config = configs.read(model, findings)
        report |= {"source": config.source, "quantization": config.quantization}
        if reason := configs.why_not_served(config):
            findings.warning(reason, "Nothing to mend: the plugin leaves this model to vLLM")
            return report | {"stays_on_vllm": [reason]}
        text = configs.text_entries(config, findings)
        configs.require_readable(config)
        require_split(text, ranks)
    except ConfigError as error:
        findings.fault(*error.args)
        return report

    dtype = _automatic_dtype(config, device) if dtype == "auto" else dtype
    on_gpu = device.type == "cuda"
    plan = _plan(config, text, ranks, device, findings)
    own, left = list(model_reasons(SimpleNamespace(**text))), plan.left() if plan else {}
    if on_gpu:
        report["in_part"] = on_vllms_kernels(left)
    else:
        own += dict.fromkeys(left.values())
    warn_of_stock_layers(own, findings)
    if config.quantization and (own or set_up) and not on_gpu:
        findings.warning(
            f"vLLM has no CPU kernels for {config.quantization} weights, and no GPU is visible",
            "Serve this checkpoint on a GPU, or an unquantized one here",
        )
    if on_gpu and not isinstance(device, AbsentGpu) and ranks > torch.cuda.device_count():
        findings.warning(
            f"--tp is {ranks}, and this machine shows {torch.cuda.device_count()} GPUs",
            "Use fewer ranks, or more machines",
        )
    report |= sizes_report(text, ranks) | {"dtype": dtype, "stays_on_vllm": set_up + own}
    if not report["stays_on_vllm"]:
        on_rank = sites.model_in_engine(text, ranks, device, getattr(torch, dtype), plan=plan)
        try:
            report["paths"] = paths_report(on_rank, findings)
        except InvarianceError as error:
            findings.fault(str(error), "Remove the cause, or unset VLLM_BATCH_INVARIANT")
    return report


def _plan(
    config: Config, text: dict[str, Any], ranks: int, device: Device, findings: Findings
) -> Plan | None:
    """How our layers hold a quantized model."""
    if not (section := config.quantization_config):
        return None
    handover = Handover(fp4_inputs=why_fp4_stays_stock(device))
    plan = Plan(read_format(section), text, ranks, None, config.tensor_names(), handover)
    warn_of_plan(plan, ranks, findings)
    return plan


def warn_of_plan(plan: Plan, ranks: int, findings: Findings) -> None:
    if any(reason.endswith("act-order") for reason in plan.left().values()):
        findings.warning(
            "vLLM has no kernels for act-order either, and refuses such a checkpoint",
            "Quantize the model without act-order, or with a static one",
        )
    if large := [
        owner for owner in plan.widened() if re.search(r"mlp\.(experts|\w+_proj)$", owner)
    ]:
        findings.warning(
            f"{describe(large)} are dequantized at load, and take two to four times the memory: "
            f"their parts differ in format, or --tp {ranks} cuts the blocks that share a scale",
            "If it is the ranks, use fewer, or --enable-expert-parallel",
        )


def _automatic_dtype(config: Config, device: Device) -> str:
    """vLLM runs a float32 checkpoint in half precision, and bfloat16 from Ampere on."""
    is_old = device.type == "cuda" and capability_of(device) < (8, 0)
    return "float16" if is_old or config.entry("dtype", "torch_dtype") == "float16" else "bfloat16"


def paths_report(model: sites.ModelOnRank, findings: Findings) -> list[dict[str, Any]]:
    # That no kernel runs at all is a fault already.
    known = why_no_kernels(model.projections.device)
    rows: dict[str, list[dict[str, Any]]] = {layer: [] for layer in PATHS}
    for tokens in TOKEN_COUNTS:
        for choice in path_table.choices(model, tokens):
            passed = []
            for path, reason, is_fallback in choice.passed:
                passed.append({"path": path.name, "reason": reason, "is_fallback": is_fallback})
                if is_fallback and reason != known:
                    variable = flags.FLAGS[path.flags[0]].variable
                    findings.fallback(
                        f"{choice.layer} falls back from {path.name}: {reason}",
                        f"The answer stays right. To make it a choice, set {variable}=0",
                    )
            row = {"layer": choice.layer, "tokens": tokens, "path": choice.name}
            rows[choice.layer].append(row | {"passed_over": passed})
    return [row for of_layer in rows.values() for row in of_layer]
