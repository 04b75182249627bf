"""Each module and bridge: its functions, its self-test, and whose module its name gives in vLLM."""

from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from corex_ops import _library, compat
from corex_ops.support import why_no_kernels
from model_patches import flags
from model_patches.tools import shims
from model_patches.tools.doctor import self_tests
from model_patches.tools.doctor.findings import Findings
from model_patches.tools.doctor.vllm_copies import loads_plugin
from model_patches.tools.errors import first_line

OURS = "corex-ops"


def _owner_in(folder: str, name: str) -> str | None:
    """Who answers `from vllm import name` without the plugin. The file is not imported."""
    spec = PathFinder.find_spec(name, [folder])
    if spec is None or spec.origin is None:
        return None
    return OURS if shims.is_shim(Path(spec.origin)) else spec.origin


def _self_test(module: Any, name: str, device: torch.device, findings: Findings) -> str:
    if why_no_kernels(device):
        return "not run"
    failed = []
    for function in module.__all__:
        try:
            self_tests.run(name, function, getattr(module, function), device)
        except Exception as error:  # Whatever a kernel raises is the diagnosis.
            if "out of memory" in str(error):
                findings.warning(
                    f"{device} has no memory left for the self-tests", "Run this while it is idle"
                )
                return "not run"
            failed.append(function)
            findings.fault(
                f"{name}.{function} fails its self-test on {device}: {first_line(error)}",
                _library.REMEDY,
            )
    return f"FAILED: {', '.join(failed)}" if failed else "passed"


def check_modules(
    vllm: dict[str, Any], device: torch.device, findings: Findings
) -> list[dict[str, Any]]:
    devices = dict.fromkeys([torch.device("cpu"), device])
    folder = vllm["imported"] and vllm["imported"]["folder"]
    plugin_provides = folder and loads_plugin(vllm) and flags._USE_COREX
    rows = []
    for name in compat.MODULES:
        bare = _owner_in(folder, name) if folder else None
        module = getattr(compat, name)
        row = {"name": name, "functions": module.__all__}
        row["self_test"] = {str(each): _self_test(module, name, each, findings) for each in devices}
        row["from_vllm"] = {"bare": bare, "with_plugin": OURS if plugin_provides else bare}
        rows.append(row)
    if folder:
        _check_folder(folder, [row["from_vllm"]["bare"] for row in rows], findings)
    return rows


def _check_folder(folder: str, owners: list[str | None], findings: Findings) -> None:
    install = f"corex-ops shims install {folder}"
    others = [owner for owner in owners if owner not in (None, OURS)]
    if Path(folder, shims.STORE).exists() and set(owners) != {OURS}:
        findings.fault(
            f"only {owners.count(OURS)} of the {len(owners)} shims in {folder} are in effect",
            f"Run `{install}` again, or `corex-ops shims remove {folder}`",
        )
    elif others:
        findings.warning(
            f"{folder} has its own file for {len(others)} of the modules, which an import gives "
            "until the plugin has loaded",
            f"To get ours always: {install}",
        )
