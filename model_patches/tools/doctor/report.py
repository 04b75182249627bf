"""Runs every check."""

import platform
import warnings
from importlib import import_module, metadata
from typing import Any, NamedTuple

import torch

from model_patches.tools.compare.process import EngineError, run_side
from model_patches.tools.doctor.findings import Finding, Findings
from model_patches.tools.doctor.variables import check_flags, check_unknown_variables
from model_patches.tools.doctor.vllm_copies import check_vllm, why_plugin_stays_out
from model_patches.tools.errors import CommandError, first_line


class Model(NamedTuple):
    name: str
    ranks: int = 1
    dtype: str = "auto"
    gpu: str | None = None  # the compute capability of one that is not here


Target = Model | list[str]  # or the arguments of `vllm serve`


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"corex-ops": None, "python": platform.python_version()}
    found |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    for name in "corex-ops", "vllm", "transformers", "triton":
        found[name] = next((each.version for each in metadata.distributions(name=name)), None)
    return found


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


def _check_command_line(words: list[str], findings: Findings) -> dict[str, Any] | None:
    # The verdict should say why, where the engine would only stop.
    variables = {"VLLM_COREX_REQUIRED": "0"}
    try:
        (result,) = run_side(
            "command line", "", {"words": words}, [("judge", {})], environment=variables
        ).results
    except EngineError as error:
        findings.fault(f"vllm serve would not start: {error.cause}", "Mend what it names")
        return None
    if "wrong_arguments" in result:
        raise CommandError(f"vllm serve: {result['wrong_arguments']}")
    findings.extend(Finding(*finding) for finding in result["findings"])
    return result["model"]


def _absent_gpu(capability: str) -> Any:
    from corex_ops.support import KNOWN_CHIPS, AbsentGpu

    known = {str(arch / 10): arch for arch in KNOWN_CHIPS}
    if capability not in known:
        wanted = ", ".join(known) or "none, since the kernel library does not load"
        raise CommandError(f"--gpu is {capability!r}; the known compute capabilities are {wanted}")
    return AbsentGpu(known[capability])


def _check_engine(report: dict[str, Any], target: Target | None, findings: Findings) -> list[str]:
    """Fills in the report, and gives all that keeps our layers from running."""
    # Only now: these import the flags and the ops.
    from model_patches.tools.doctor import machine
    from model_patches.tools.doctor.model import check_model
    from model_patches.tools.doctor.modules import check_modules
    from model_patches.tools.doctor.verdict import set_up_reasons

    here, vllm = torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), report["vllm"]
    device = _absent_gpu(target.gpu) if isinstance(target, Model) and target.gpu else here
    report["library"] = machine.check_library(findings)
    report["devices"] = machine.check_devices(findings)
    report["modules"] = check_modules(vllm, here, findings)
    set_up, earlier = set_up_reasons(vllm, device), len(findings)
    stays_out = why_plugin_stays_out(vllm)
    if isinstance(target, Model):
        report["model"] = check_model(*target[:3], device, set_up, findings)
    elif target and not stays_out and "VLLM_USE_COREX is off" not in set_up:
        report["model"] = _check_command_line(target, findings)
        set_up = []  # The engine's rules cover the device too.
    of_model = report["model"]["stays_on_vllm"] if report["model"] else []
    return set_up + stays_out + of_model + findings.faults(since=earlier)


def examine(target: Target | None = None) -> dict[str, Any]:
    """The whole report, as data for JSON."""
    findings = Findings()
    flags = check_flags(findings)
    wrong_flags = findings.faults()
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
        from model_patches.tools.doctor.verdict import conclude

        verdict = conclude(report, wrong_flags + _check_engine(report, target, findings))
    else:
        verdict = {"verdict": "not accelerated", "accelerated": False, "reasons": findings.faults()}
    is_required = any(flag["name"] == "_COREX_REQUIRED" and flag["value"] for flag in flags)
    if is_required and not verdict["accelerated"]:
        findings.fault(
            "VLLM_COREX_REQUIRED is on, and our layers would not run",
            "Mend the causes at the top of this report, or: unset VLLM_COREX_REQUIRED",
        )
    listed = [finding._asdict() for finding in sorted(findings, key=lambda f: f.level)]
    return verdict | report | {"findings": listed, "ok": not findings.faults()}
