"""Takes the path that the rules give a step: reports its fallbacks, and counts it."""

import logging
from collections import Counter

from corex_ops import support
from corex_ops._library import LOAD_ERROR, listen_for_untuned
from model_patches import flags, metrics
from model_patches.dispatch.steps import explain, portable_since
from model_patches.dispatch.table import TENSOR_CORES, Path, Site
from model_patches.log import logger, strict_refusal

_STEPS_WITH_WEIGHTS = ("projections", "LM head", "gate and up", "MoE block", "experts")

# How often each (step, path name) was chosen in this process. A graph counts once.
taken: Counter[tuple[str, str]] = Counter()
_reported: set[str] = set()


def _warn_once(what: str, reason: str) -> None:
    if reason not in _reported:
        _reported.add(reason)
        # Importing corex_ops has warned of a library that does not load.
        level = logging.INFO if reason == LOAD_ERROR else logging.WARNING
        logger.log(level, "corex-ops: %s: %s", what, reason)


@support.run_while_tracing
def _report_fallback(what: str, reason: str, is_strict: bool) -> None:
    if is_strict:
        raise strict_refusal(f"{what}: {reason}")
    metrics.fallbacks.add()
    _warn_once(what, reason)


@support.run_while_tracing
def _report_untuned(step: str, reason: str) -> None:
    metrics.untuned.add()
    _warn_once(step, reason)


# GDN has too many tensors to describe to the planner in each step, so its ops speak up themselves.
listen_for_untuned(lambda cause: _report_untuned("GDN", portable_since(cause)))


def report_fallback(what: str, reason: str) -> None:
    """Warns once for each reason, or raises in strict mode."""
    # The flag is read out here, where torch.compile sees it and traces again if it changes.
    _report_fallback(what, reason, flags._COREX_STRICT)


@support.run_while_tracing
def count(step: str, name: str) -> None:
    taken[step, name] += 1


def name_of(step: str, path: Path, site: Site) -> str:
    """As the log and `taken` give it: with the formats of the weights that the step reads."""
    if site.formats and step in _STEPS_WITH_WEIGHTS:
        return f"{path.name} [{', '.join(site.formats)}]"
    return path.name


def choose(step: str, site: Site) -> Path:
    """The path that `step` takes now."""
    path, passed = explain(step, site)
    for miss in passed:
        if miss.is_fallback:
            report_fallback(f"{step} falls back to {path.name}", miss.reason)
        elif miss.path == TENSOR_CORES:
            _report_untuned(step, miss.reason)
    count(step, name_of(step, path, site))
    return path
