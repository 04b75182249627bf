"""The releases of vLLM and torch under which our layers and the CPU platform run."""

import re
from pathlib import Path

from model_patches import flags

TESTED_VLLM = ("0.35", "0.36")
_OLDEST_TORCH, _NEWEST_TORCH = (2, 11), (2, 14)
_UNBUILT = "dev"  # The version of a source checkout, and of the wheel of vLLM 0.6.3.
# A build of vLLM's main branch is named after the last release, with a later patch number.
_RELEASE = re.compile(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?")


def _why_not_this_vllm(folder: Path, version: str) -> str | None:
    if version == _UNBUILT:
        if (folder / "models" / "qwen3_5").is_dir():
            return None
        version = "one without Qwen3.5"
    elif (release := _RELEASE.fullmatch(version)) and release[1] in TESTED_VLLM:
        return None
    return f"vLLM {' or '.join(TESTED_VLLM)}, not {version}"


def why_untested(vllm_folder: Path, vllm_version: str) -> str | None:
    """Why the vLLM in that folder, under the installed torch, is no tested set-up."""
    import torch

    needed, version = _why_not_this_vllm(vllm_folder, vllm_version), torch.__version__
    if not needed and not _OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) <= _NEWEST_TORCH:
        needed = "torch {}.{} to {}.{}, not {}".format(*_OLDEST_TORCH, *_NEWEST_TORCH, version)
    return needed and f"the model override needs {needed}"


def why_not_beside(vllm_folder: Path, vllm_version: str) -> str | None:
    """Why the plugin stays out of that vLLM."""
    reason = None if flags._COREX_ANY_VLLM else why_untested(vllm_folder, vllm_version)
    return reason and f"{reason} (VLLM_COREX_ANY_VLLM=1 tries it anyway)"
