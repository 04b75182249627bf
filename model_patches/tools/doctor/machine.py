"""The devices and the kernel library."""

import os
import platform
from typing import Any

import torch

from corex_ops import _library
from corex_ops.support import why_no_kernels
from model_patches.tools.doctor.findings import Findings


def check_library(findings: Findings) -> dict[str, Any]:
    chosen = bool(os.environ.get("COREX_LIBRARY"))
    if _library.LOAD_ERROR:
        unset = "COREX_LIBRARY selects this file: correct or unset it. Or: " if chosen else ""
        findings.fault(_library.LOAD_ERROR, unset + _library.REMEDY)
    return {
        "file": str(_library.PATH),
        "from_environment": chosen,
        "error": _library.LOAD_ERROR,
        "cuda_archs": list(_library.CUDA_ARCHS),
        "instruction_sets": list(_library.INSTRUCTION_SETS),
    }


def check_devices(findings: Findings) -> list[dict[str, Any]]:
    cpu = f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    names = {torch.device("cpu"): f"{cpu}, {_library.INSTRUCTION_SET}"}
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            names[torch.device("cuda", index)] = (
                f"{gpu.name}, {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
            )
    elif torch.cuda.device_count():
        findings.fault(
            "there is a GPU, but torch cannot start CUDA on it",
            f"Install a driver for CUDA {torch.version.cuda}, or a torch built for this driver",
        )
    rows = []
    for device, name in names.items():
        reason = why_no_kernels(device)
        if reason and not _library.LOAD_ERROR:
            findings.fault(
                f"no kernel runs on {name}: {reason}",
                f"Have an nvcc that suits the driver on PATH. {_library.REMEDY}",
            )
        rows.append({"device": str(device), "name": name, "why_no_kernels": reason})
    return rows
