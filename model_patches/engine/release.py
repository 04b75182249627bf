"""Whether the plugin goes into the vLLM of this process."""

from pathlib import Path

from model_patches import flags, log
from model_patches.dispatch.versions import why_not_beside, why_untested


def _vllm() -> tuple[Path, str]:
    import vllm

    return Path(vllm.__file__).parent, vllm.__version__


def why_not_this_release() -> str | None:
    return why_not_beside(*_vllm())


def warn_if_untested() -> None:
    """Both entry points ask, and vLLM may stop before it calls the second."""
    if reason := why_not_this_release():
        log.warn_once(f"neither our layers nor the CPU platform run: {reason}")
    elif flags._COREX_ANY_VLLM and (reason := why_untested(*_vllm())):
        log.warn_once(f"{reason}, but VLLM_COREX_ANY_VLLM is on. Check it with `corex-ops verify`")
