"""Decides whether to offer the platform. Every vLLM process on every machine runs this."""

from contextlib import suppress
from importlib.metadata import entry_points

from model_patches.engine import release

PLATFORM = "model_patches.engine.cpu_platform.platform.CorexCpuPlatform"

_asking_others = False


def platform_if_needed() -> str | None:
    """The platform's class name if vLLM would otherwise find no device, else None."""
    global _asking_others
    # The plugins that we ask include this one, and perhaps others that ask in turn.
    if _asking_others or not _vllm_has_cpu_runner():
        return None
    _asking_others = True
    try:
        if _has_another_platform():
            return None
    finally:
        _asking_others = False
    release.warn_if_untested()
    return None if release.why_not_this_release() else PLATFORM


def _vllm_has_cpu_runner() -> bool:
    """Whether this vLLM has the runner that needs no Triton, and lists its own platforms."""
    with suppress(ImportError):
        from vllm import platforms

        has_list = hasattr(platforms, "builtin_platform_plugins")
        return has_list and hasattr(platforms.Platform, "uses_standalone_cpu_model_runner")
    return False


def _has_another_platform() -> bool:
    import torch
    from vllm import envs, platforms

    # vLLM prefers any plugin to its own platforms and fails on two plugins, without telling
    # one about the others. Its own probes cover accelerators and real CPU builds.
    probes = list(platforms.builtin_platform_plugins.values())
    for plugin in entry_points(group="vllm.platform_plugins"):
        if envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS:
            probes.append(lambda plugin=plugin: plugin.load()())
    # A device that torch sees and vLLM misses is a broken set-up, which the CPU would hide.
    for probe in *probes, torch.accelerator.is_available:
        with suppress(Exception):  # vLLM also counts a probe that fails as inactive, and logs it.
            if probe():
                return True
    return False
