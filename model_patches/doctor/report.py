"""Runs every check."""

import platform
import warnings
from importlib import import_module, metadata
from typing import Any

import torch

from model_patches.doctor.findings import Findings, first_line
from model_patches.doctor.variables import check_flags, check_unknown_variables
from model_patches.doctor.vllm_copies import check_vllm


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> dict[str, str | None]:
    return {
        "corex-ops": _version("corex-ops"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        **{name: _version(name) for name in ("vllm", "transformers", "triton")},
    }


def _imports_ops(findings: Findings) -> bool:
    with warnings.catch_warnings():
        # A library that does not load becomes a finding later.
        warnings.filterwarnings("ignore", "corex_ops: ", RuntimeWarning)
        try:
            import_module("corex_ops")
        except Exception as error:
            # No class of error can be imported from a package whose import fails.
            if str(error).startswith("COREX_CPU_ISA"):
                findings.fault(str(error), "Correct it, or: unset COREX_CPU_ISA")
            else:
                findings.fault(
                    f"corex_ops does not import: {first_line(error)}",
                    "Its library may be older than its Python files. Install corex-ops again",
                )
            return False
    return True


def examine(model: str | None, ranks: int, dtype: str) -> dict[str, Any]:
    """The whole report, as data for JSON."""
    findings = Findings()
    flags = check_flags(findings)
    report: dict[str, Any] = {
        "versions": _versions(),
        "library": None,
        "devices": [],
        "vllm": check_vllm(findings),
        "modules": [],
        "flags": flags,
        "unknown_variables": check_unknown_variables([f["variable"] for f in flags], findings),
        "model": None,
    }
    if _imports_ops(findings):
        # Only now: these import the flags and the ops.
        from model_patches.doctor import machine
        from model_patches.doctor.model import check_model
        from model_patches.doctor.modules import check_modules

        device = machine.engine_device()
        report["library"] = machine.check_library(findings)
        report["devices"] = machine.check_devices(findings)
        report["modules"] = check_modules(report["vllm"], device, findings)
        if model is not None:
            report["model"] = check_model(model, ranks, dtype, device, report["vllm"], findings)
    return report | {
        "findings": [finding._asdict() for finding in sorted(findings, key=lambda f: f.level)],
        "ok": all(finding.level != "fault" for finding in findings),
    }
