"""What the plugin tells the operator, and what it refuses to go on without."""

import logging
from functools import cache

from model_patches import flags

# Only loggers under "vllm" reach vLLM's log. Without vLLM this is an ordinary logger.
logger = logging.getLogger("vllm.corex")


class FallbackError(RuntimeError):
    """A layer would have fallen back under VLLM_COREX_STRICT=1."""


class NotAcceleratedError(RuntimeError):
    """Our layers would not run under VLLM_COREX_REQUIRED=1."""


@cache
def say_once(message: str) -> None:
    logger.info("corex-ops: %s", message)


@cache
def warn_once(message: str) -> None:
    logger.warning("corex-ops: %s", message)


def strict_refusal(cause: str) -> FallbackError:
    return FallbackError(f"{cause}. VLLM_COREX_STRICT=1 makes this an error.")


def refuse_if_required(reason: str) -> None:
    """`reason` says why our layers will not run."""
    if flags._COREX_REQUIRED:
        raise NotAcceleratedError(f"corex-ops' layers are required, but {reason}")
