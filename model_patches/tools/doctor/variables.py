"""The flags' values and sources, and the variables that look like flags but are none."""

import difflib
import os
from importlib import import_module
from typing import Any

from model_patches.tools.doctor.findings import Findings

_LOOK_ALIKES = ("USE_COREX", "USE_IX_", "USE_NAIVE_BATCHED", "VLLM_COREX")


def _import_flags() -> Any:
    """The flags module, even if a variable stops its import. That flag then has its default."""
    try:
        return import_module("model_patches.flags")
    except ValueError as error:
        variable = str(error).partition(" ")[0]
        value = os.environ.pop(variable)
        try:
            return _import_flags()
        finally:
            os.environ[variable] = value


def check_flags(findings: Findings) -> list[dict[str, Any]]:
    """Must run before anything else imports the flags."""
    flags, rows = _import_flags(), []
    for name, flag in flags.FLAGS.items():
        value = getattr(flags, name)
        try:
            source = "default" if flag.from_environment() is None else "environment"
        except ValueError as error:
            findings.fault(str(error), f"Correct it, or: unset {flag.variable}")
            value, source = None, "environment"
        rows.append(
            {
                "name": name,
                "variable": flag.variable,
                "value": value,
                "source": source,
                "text": os.environ.get(flag.variable),
                "meaning": flag.meaning,
            }
        )
    if not flags._USE_COREX:
        findings.warning(
            "VLLM_USE_COREX is off, so the plugin does nothing and no other flag counts",
            "To use the plugin: unset VLLM_USE_COREX",
        )
    return rows


def check_unknown_variables(known: list[str], findings: Findings) -> dict[str, str]:
    """Each variable that matches no flag, with the nearest one that does."""
    nearest = {}
    for name in sorted(os.environ.keys() - set(known)):
        if any(part in name.upper() for part in _LOOK_ALIKES):
            (nearest[name],) = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
            findings.warning(
                f"{name} matches no flag, so it has no effect",
                f"The nearest name is {nearest[name]}",
            )
    return nearest
