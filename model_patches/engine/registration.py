"""Puts the plugin into vLLM, or stands aside."""

from importlib.util import find_spec

import vllm

from model_patches import flags, log, metrics
from model_patches.dispatch.model import ARCHITECTURES, DRAFTERS
from model_patches.engine import release, vllm_names


def _stand_aside(reason: str) -> None:
    log.refuse_if_required(reason)
    if find_spec("prometheus_client"):  # An untested vLLM need not have it.
        metrics.report_absence()


def register() -> None:
    untested = release.why_not_this_release()
    if not untested:
        # Known variables draw no warning from vLLM, and they enter its compile cache's key.
        from vllm.envs import environment_variables

        for name, flag in flags.FLAGS.items():
            environment_variables.setdefault(flag.variable, lambda name=name: getattr(flags, name))

    if not flags._USE_COREX:
        _stand_aside("VLLM_USE_COREX is off")
        log.say_once("VLLM_USE_COREX is off, so Qwen3.5 runs on vLLM's own layers")
        return
    vllm_names.provide()
    if untested:
        _stand_aside(untested)
        if flags._COREX_STRICT:
            raise log.strict_refusal(untested)
    release.warn_if_untested()
    if untested:
        return
    from model_patches.engine import config
    from model_patches.engine.quantization import admission

    admission.install()
    config.install()
    for name in ARCHITECTURES + DRAFTERS:
        vllm.ModelRegistry.register_model(name, f"model_patches.engine.qwen3_5.model:{name}")
