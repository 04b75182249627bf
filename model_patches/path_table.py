"""Which path each kind of layer takes in a given model, worked out from the table of paths."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from itertools import groupby
from typing import NamedTuple

from corex_ops._library import INSTRUCTION_SET
from corex_ops.planner import NO_LIMIT
from model_patches.dispatch.steps import PassedOver, explain
from model_patches.dispatch.table import (
    ENGINE,
    GDN_PREFILL,
    GROUPED_GEMM,
    LINEAR,
    PAGED_ATTENTION,
    PATHS,
    STEPS,
    STREAMED_LINEAR,
    Path,
    Site,
)
from model_patches.paths import name_of
from model_patches.sites import ModelOnRank
from model_patches.tables import format_table


class Choice(NamedTuple):
    layer: str
    path: Path
    passed: list[PassedOver]
    name: str  # of the path, with the weights' formats

    @property
    def reasons(self) -> str:
        reasons = list(dict.fromkeys(miss.reason for miss in self.passed))
        # The last limit of tokens that a batch is over implies the earlier ones.
        limits = [reason for reason in reasons if re.fullmatch(r"over \d+ tokens", reason)]
        return "; ".join(reason for reason in reasons if reason not in limits[:-1])


def choices(model: ModelOnRank, tokens: int) -> Iterator[Choice]:
    """The steps that run for a batch of `tokens`. A fused op stands for the steps it covers."""
    plain, mlp, gdn, lm_head = (site._replace(tokens=tokens) for site in model[:4])

    def choice(step: str, site: Site) -> Choice:
        if reason := model.engine_runs.get(step):
            return Choice(step, ENGINE, [PassedOver(PATHS[step][0], reason, False)], ENGINE.name)
        path, passed = explain(step, site)
        return Choice(step, path, passed, name_of(step, path, site))

    yield (projections := choice("projections", plain))
    if projections.path != STREAMED_LINEAR:
        yield choice("norm", plain)

    if not mlp.experts:
        yield (gate_and_up := choice("gate and up", mlp))
        if gate_and_up.path == LINEAR:
            yield choice("activation", mlp)
    else:
        yield (block := choice("MoE block", mlp))
        if block.path == STEPS:
            experts = choice("experts", mlp._replace(switches=model.routed))
            if experts.path == ENGINE:
                yield experts
            else:
                yield from (choice("routing", mlp), experts, choice("reduction", mlp))
            if experts.path == GROUPED_GEMM:
                yield choice("sorting", mlp)

    yield (block := choice("GDN rings" if model.keeps_rings else "GDN block", gdn))
    if block.path == STEPS:
        yield choice("GDN decode", gdn)
    if model.keeps_rings:
        yield choice("GDN settling", gdn)
    elif model.verifies_drafts:
        yield choice("GDN drafts", gdn)
    yield (prefill := choice("GDN prefill", gdn))
    is_fused = block.path != STEPS and prefill.path.op == GDN_PREFILL.op
    if not is_fused and (block.path == STEPS or prefill.path != ENGINE):
        yield choice("GDN convolution", gdn)
    if not is_fused:
        yield choice("GDN norm", gdn)

    yield choice("q/k norm", plain)
    if model.engine_attends:
        reason = PassedOver(PAGED_ATTENTION, model.engine_attends, False)
        yield Choice("attention", ENGINE, [reason], ENGINE.name)
    else:
        yield choice("attention decode", model.attention)
        yield choice("attention prefill", model.attention)
        yield choice("attention", model.attention)
    yield choice("output gate", plain)
    yield choice("LM head", lm_head)


def render(model: ModelOnRank) -> str:
    """A row for each kind of layer and range of token counts over which its path is the same."""
    lasts = {0}
    for each in model.routed, *(site.switches for site in model[:4]):
        lasts |= {each.most_direct, each.most_gemm, each.fewest_fp8 - 1}
    firsts = sorted(last + 1 for last in lasts if last < NO_LIMIT - 1)
    by_layer: dict[str, list[tuple[int, Choice]]] = {}
    for index, tokens in enumerate(firsts):
        for choice in choices(model, tokens):
            by_layer.setdefault(choice.layer, []).append((index, choice))

    rows = [("layer", "tokens", "path", "why not a better path")]
    for layer in sorted(by_layer, key=list(PATHS).index):
        for (name, reasons), run in groupby(by_layer[layer], lambda e: (e[1].name, e[1].reasons)):
            indices = [index for index, _ in run]
            first, after = firsts[indices[0]], firsts[indices[-1] + 1 :]
            span = f"{first}-{after[0] - 1}" if after else f"{first}+"
            rows.append((layer, span, name, reasons))
    site = model.projections
    dtype = str(site.dtype).removeprefix("torch.")
    kernels = f", {INSTRUCTION_SET}" if site.device.type == "cpu" else ""
    title = f"corex-ops {version('corex-ops')} paths on {site.device}, {dtype}{kernels}"
    return f"{title}:\n{format_table(rows)}"
