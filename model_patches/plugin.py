"""The two entry points that vLLM calls in each of its processes."""


def register() -> None:
    """Entry point `corex` in `vllm.general_plugins`. Calling it again changes nothing."""
    from model_patches.engine.registration import register

    register()


def cpu_platform() -> str | None:
    """Entry point `corex_cpu` in `vllm.platform_plugins`."""
    from model_patches.engine.cpu_platform.detection import platform_if_needed

    return platform_if_needed()
