"""Whether an engine's GDN states get rings, as far as the flags, the device and the sizes say."""

import torch

from model_patches import flags
from model_patches.dispatch.steps import explain, why_unchunked
from model_patches.dispatch.table import ENGINE, GDN_REPLAY, Site

SLOWER_ON_CPU = "a CPU is quicker without rings"


def why_no_rings(site: Site) -> str | None:
    if (
        site.device.type == "cpu"
        and flags.FLAGS["_USE_COREX_GDN_REPLAY"].from_environment() is None
    ):
        return SLOWER_ON_CPU
    if flags._BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is on"
    path, passed = explain("GDN rings", site)
    if path != GDN_REPLAY:
        return passed[0].reason
    # The tuned kernel needs what the prefill's need, but takes float32 too.
    if site.device.type == "cuda" and (cause := why_unchunked(site._replace(dtype=torch.bfloat16))):
        return f"rings have no tuned kernel, since {cause}"
    return "vLLM's GDN prefill runs" if explain("GDN prefill", site)[0] == ENGINE else None
