"""The versions of vLLM and torch under which the model override goes in."""

from pathlib import Path

_TESTED_VLLM = "0.35."
_OLDEST_TORCH, _NEWEST_TORCH = (2, 11), (2, 14)
_UNBUILT = "dev"  # The version of a source checkout, and of the wheel of vLLM 0.6.3.


def why_not_this_vllm(version: str) -> str | None:
    """Why the model override stays out of this version of vLLM, or None if it goes in."""
    if version.startswith((_TESTED_VLLM, _UNBUILT)):
        return None
    return f"the model override needs vLLM {_TESTED_VLLM}x, not {version}"


def _why_not_this_torch(version: str) -> str | None:
    if _OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) <= _NEWEST_TORCH:
        return None
    tested = "{}.{} to {}.{}".format(*_OLDEST_TORCH, *_NEWEST_TORCH)
    return f"the model override needs torch {tested}, not {version}"


def why_not_beside(vllm_folder: Path, vllm_version: str) -> str | None:
    """Why the override stays out of the vLLM in that folder, under the installed torch."""
    import torch

    if vllm_version == _UNBUILT and not (vllm_folder / "models" / "qwen3_5").is_dir():
        return f"the model override needs vLLM {_TESTED_VLLM}x, not one without Qwen3.5"
    return why_not_this_vllm(vllm_version) or _why_not_this_torch(torch.__version__)


def why_not_in_this_process() -> str | None:
    import vllm

    return why_not_beside(Path(vllm.__file__).parent, vllm.__version__)
