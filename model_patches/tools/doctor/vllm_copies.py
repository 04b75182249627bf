"""Which vLLM Python imports, and whether it will load the plugin. vLLM itself is never imported."""

import os
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from model_patches import plugin
from model_patches.tools.doctor.findings import Findings

_ENTRY_POINTS = (
    ("vllm.general_plugins", "corex", plugin.register),
    ("vllm.platform_plugins", "corex_cpu", plugin.cpu_platform),
)
_VERSION = re.compile(r"""^__version__\b[^'"\n]*=\s*['"]([^'"]+)""", re.MULTILINE)


def _describe(folder: Path) -> dict[str, str]:
    """With what `vllm.__version__` would be."""
    files = (folder / name for name in ("_version.py", "version.py", "__init__.py"))
    text = "\n".join(file.read_text(errors="replace") for file in files if file.is_file())
    return {
        "folder": str(folder),
        "version": found[1] if (found := _VERSION.search(text)) else "dev",
    }


def _why_not_beside(copy: dict[str, str]) -> str | None:
    # Only now: it imports the flags, which `check_flags` must do first.
    from model_patches.dispatch.versions import why_not_beside

    return why_not_beside(Path(copy["folder"]), copy["version"])


def _copies_under(roots: list[str]) -> list[Path]:
    folders = dict.fromkeys(Path(root, "vllm").resolve() for root in roots)
    return [folder for folder in folders if os.path.isfile(folder / "__init__.py")]


def _editable_copies() -> list[Path]:
    """An editable install is found by a finder of its own, and not along sys.path."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    specs = [finder.find_spec("vllm", None) for finder in finders]
    return [Path(spec.origin).parent.resolve() for spec in specs if spec and spec.origin]


def check_vllm(findings: Findings) -> dict[str, Any]:
    spec = find_spec("vllm")
    imported = Path(spec.origin).parent.resolve() if spec and spec.origin else None
    copies = dict.fromkeys(_copies_under(sys.path) + _editable_copies())
    shadowed = [folder for folder in copies if folder != imported]
    # The `corex-ops` script does not search the working directory, but `python -m` does.
    here = [folder for folder in _copies_under(["."]) if folder not in (imported, *shadowed)]

    if imported is None and spec and shadowed:
        bare = ", ".join(spec.submodule_search_locations or ())
        findings.fault(
            f"`import vllm` gives {bare}, which is no package, instead of {shadowed[0]}",
            "Rename that folder, or start from another directory",
        )
    elif imported is None:
        findings.warning(
            "vLLM is not installed. The ops, the modules and the blocks work without it",
            "To serve a model: pip install 'corex-ops[vllm]'",
        )
    else:
        if shadowed:
            findings.warning(
                f"the vLLM in {imported} shadows {', '.join(map(str, shadowed))}",
                "If you meant the other, start from another directory, or mend PYTHONPATH",
            )
        if reason := _why_not_beside(_describe(imported)):
            findings.fallback(
                f"neither our layers nor the CPU platform run: {reason}",
                "Call the modules or the blocks from your own model file, or: "
                "pip install 'corex-ops[vllm]'",
            )
    if here and imported:
        findings.warning(
            f"`python -m` and `python -c`, started here, import {here[0]}, which shadows "
            f"{imported}",
            "If you mean the installed vLLM, start from another directory",
        )
    return {
        "imported": _describe(imported) if imported else None,
        "shadowed": [_describe(folder) for folder in shadowed],
        "in_working_directory": _describe(here[0]) if here else None,
        "entry_points": _check_entry_points(imported is not None, findings),
    }


def _check_entry_points(has_vllm: bool, findings: Findings) -> list[dict[str, Any]]:
    allowed, rows = os.environ.get("VLLM_PLUGINS"), []
    for group, name, function in _ENTRY_POINTS:
        target = f"{function.__module__}:{function.__name__}"
        found = any(e.value == target for e in metadata.entry_points(group=group, name=name))
        is_allowed = allowed is None or name in allowed.split(",")
        if has_vllm and not found:
            findings.fault(
                f"the entry point {name} is not in {group}, so vLLM will not load it",
                "Install corex-ops with pip, into vLLM's environment. PYTHONPATH is not enough",
            )
        elif has_vllm and not is_allowed:
            findings.warning(
                f"VLLM_PLUGINS={allowed!r} leaves out {name}, so vLLM will not load it",
                f"Add {name} to VLLM_PLUGINS, or unset it",
            )
        rows.append({"group": group, "name": name, "found": found, "allowed": is_allowed})
    return rows


def loads_plugin(vllm: dict[str, Any]) -> bool:
    general = vllm["entry_points"][0]
    return general["found"] and general["allowed"]


def why_plugin_stays_out(vllm: dict[str, Any]) -> list[str]:
    """Of the vLLM that `check_vllm` has described."""
    if not vllm["imported"]:
        return ["vLLM is not installed"]
    reasons = [
        not loads_plugin(vllm) and "vLLM does not load the plugin",
        _why_not_beside(vllm["imported"]),
    ]
    return [reason for reason in reasons if reason]
