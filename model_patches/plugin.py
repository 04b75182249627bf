"""The two entry points that vLLM calls in each of its processes."""

import logging

from model_patches.rules.model import ARCHITECTURES, DRAFTERS
from model_patches.rules.versions import why_not_in_this_process, why_not_this_vllm

__all__ = ["ARCHITECTURES", "cpu_platform", "register", "why_not_this_vllm"]

logger = logging.getLogger("vllm.corex")


def register() -> None:
    """Entry point `corex` in `vllm.general_plugins`. Calling it again changes nothing."""
    import vllm

    from model_patches import flags, vllm_names

    reason = why_not_in_this_process()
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
    for architecture in ARCHITECTURES + DRAFTERS:
        vllm.ModelRegistry.register_model(
            architecture, f"model_patches.qwen3_5.model:{architecture}"
        )


def cpu_platform() -> str | None:
    """Entry point `corex_cpu` in `vllm.platform_plugins`."""
    from model_patches.cpu_platform import platform_if_needed

    return platform_if_needed()
