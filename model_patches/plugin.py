"""The two entry points that vLLM calls in each of its processes."""

import logging
from pathlib import Path

_TESTED_VLLM = "0.35."
_OLDEST_TORCH, _NEWEST_TORCH = (2, 11), (2, 14)
ARCHITECTURES = (
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
)
_DRAFTERS = ("Qwen3_5MoeMTP", "Qwen3_5MTP")

logger = logging.getLogger("vllm.corex")


def why_not_this_vllm(version: str) -> str | None:
    """Why the model override stays out of this version of vLLM, or None if it goes in."""
    # A source checkout that was never built calls itself "dev".
    if version.startswith((_TESTED_VLLM, "dev")):
        return None
    return f"the model override needs vLLM {_TESTED_VLLM}x, not {version}"


def why_not_here(vllm_folder: Path, vllm_version: str, torch_version: str) -> str | None:
    """The same, for the vLLM in that folder on this version of torch."""
    # The wheel of vLLM 0.6.3 calls itself "dev" too.
    if vllm_version == "dev" and not (vllm_folder / "models" / "qwen3_5").is_dir():
        vllm_version = "one without Qwen3.5"
    if reason := why_not_this_vllm(vllm_version):
        return reason
    if _OLDEST_TORCH <= tuple(map(int, torch_version.split(".")[:2])) <= _NEWEST_TORCH:
        return None
    tested = "{}.{} to {}.{}".format(*_OLDEST_TORCH, *_NEWEST_TORCH)
    return f"the model override needs torch {tested}, not {torch_version}"


def why_not_loaded() -> str | None:
    """The same, in this process."""
    import torch
    import vllm

    return why_not_here(Path(vllm.__file__).parent, vllm.__version__, torch.__version__)


def register() -> None:
    """Entry point `corex` in `vllm.general_plugins`. Calling it again changes nothing."""
    import vllm

    from model_patches import flags, vllm_names

    reason = why_not_loaded()
    if not reason:
        # Known variables draw no warning from vLLM, and they enter its compile cache's key.
        from vllm.envs import environment_variables

        for name, flag in flags.FLAGS.items():
            environment_variables.setdefault(flag.variable, lambda name=name: getattr(flags, name))

    if not flags._USE_COREX:
        logger.info("corex-ops: VLLM_USE_COREX is off, so Qwen3.5 runs on vLLM's own layers")
        return
    vllm_names.provide()
    if reason:
        from model_patches.paths import report_fallback

        report_fallback("Qwen3.5 stays on vLLM's own layers", reason)
        return

    from model_patches.kv_offload import selection
    from model_patches.quantization import admission
    from model_patches.steady import selection as worker_selection

    selection.install()
    admission.install()
    worker_selection.install()
    for architecture in ARCHITECTURES + _DRAFTERS:
        vllm.ModelRegistry.register_model(
            architecture, f"model_patches.qwen3_5.model:{architecture}"
        )


def cpu_platform() -> str | None:
    """Entry point `corex_cpu` in `vllm.platform_plugins`."""
    from model_patches.cpu_platform import platform_if_needed

    return platform_if_needed()
