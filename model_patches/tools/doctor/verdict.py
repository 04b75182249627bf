"""Whether our layers run, and what keeps them from their full speed."""

import re
from collections.abc import Iterator
from typing import Any

from corex_ops.support import Device, why_no_kernels
from model_patches import flags
from model_patches.dispatch.chips import why_chip_stays_stock
from model_patches.dispatch.table import ENGINE, TENSOR_CORES
from model_patches.tools.doctor.vllm_copies import why_plugin_stays_out

_SWITCHED_OFF = re.compile(r"VLLM\w+ is off")


def set_up_reasons(vllm: dict[str, Any], device: Device) -> list[str]:
    """What keeps our layers out of an engine on this machine, whatever the model."""
    reasons = [] if flags._USE_COREX else ["VLLM_USE_COREX is off"]
    reasons += why_plugin_stays_out(vllm) if vllm["imported"] else []
    if device.type == "cuda":
        reasons += filter(None, [why_chip_stays_stock(device) or why_no_kernels(device)])
    return reasons


def _in_part(report: dict[str, Any]) -> Iterator[str]:
    """Switch points by the number of tokens are planned, and do not count."""
    for name, flag in flags.FLAGS.items():
        if flag.default and not getattr(flags, name):
            yield f"{flag.variable} is off"
    yield from filter(None, [report["library"]["error"]])
    model = report["model"] or {"paths": [], "in_part": []}
    for row in model["paths"]:
        for miss in row["passed_over"]:
            if (
                _SWITCHED_OFF.fullmatch(miss["reason"])
                or miss["reason"] == report["library"]["error"]
            ):
                continue
            if row["path"] == ENGINE.name:
                yield f"{row['layer']} runs on vLLM's kernels: {miss['reason']}"
            elif miss["is_fallback"] or miss["path"] == TENSOR_CORES.name:
                yield f"{row['layer']}: {miss['reason']}"
    yield from model["in_part"]


def conclude(report: dict[str, Any], against: list[str]) -> dict[str, Any]:
    """`against` has all that keeps our layers from running."""
    reasons = list(dict.fromkeys(against or _in_part(report)))
    verdict = "not accelerated" if against else "accelerated in part" if reasons else "accelerated"
    return {"verdict": verdict, "accelerated": not against, "reasons": reasons}
