"""A model's sizes on one rank, as the rules take them. The engine and `doctor` both ask here."""

from typing import Any, NamedTuple

import torch

from corex_ops import planner
from corex_ops.planner import Matrix, Switches
from corex_ops.support import Device
from model_patches.dispatch.attention import why_engine_attends
from model_patches.dispatch.gdn import why_no_rings
from model_patches.dispatch.table import Site
from model_patches.quantization.plan import Plan
from model_patches.shapes import weight_shapes


class ModelOnRank(NamedTuple):
    """The sites of one rank's layers. Their token counts are filled in later."""

    projections: Site  # a GDN layer's input projections stand for all
    mlp: Site  # the MoE block's, or with no experts a dense model's gate and up projection
    gdn: Site
    lm_head: Site
    attention: Site
    routed: Switches  # of the routed experts alone
    engine_attends: str | None  # why vLLM's backend attends, if it does
    keeps_rings: bool  # beside the GDN states
    engine_runs: dict[str, str]  # the steps whose weights are all left to vLLM, and why
    verifies_drafts: bool = False


def first_expert_of_rank(experts: int, rank: int, ranks: int) -> int:
    """vLLM gives each rank a run of experts, and the first ranks one more if need be."""
    return rank * (experts // ranks) + min(rank, experts % ranks)


def gdn_site(
    device: Device, dtype: torch.dtype, hidden: int, key_size: int, value_size: int, taps: int
) -> Site:
    # vLLM's chunked kernels need a GPU, and refuse fp32.
    has_kernel = device.type == "cuda" and dtype != torch.float32
    site = Site(device, dtype, 1, hidden, engine_has_kernel=has_kernel)
    return site._replace(key_size=key_size, value_size=value_size, taps=taps)


_EXPERTS = "mlp.experts.routed_experts.w13_weight", "mlp.experts.routed_experts.w2_weight"
_MODULE_OF_STEP = {
    "projections": "in_proj_qkvz",
    "gate and up": "mlp.gate_up_proj",
    "MoE block": "mlp.experts",
    "LM head": "lm_head",
}


def matrices_on_rank(
    config: dict[str, Any], ranks: int, expert_slices: int | None = None, plan: Plan | None = None
) -> dict[str, Matrix]:
    """By their parameters' names. One that is quantized in any layer counts as quantized."""
    formats = plan.formats_by_module() if plan else {}
    matrices = {}
    for name, shape in weight_shapes(config, ranks, expert_slices).items():
        module = name.rpartition(".")[0].removesuffix(".routed_experts")
        if len(shape) > 1 and not module.endswith(("embed_tokens", "conv1d")):
            matrices[name] = Matrix(shape, formats.get(module, "plain"))
    return matrices


def _steps_left(plan: Plan) -> dict[str, str]:
    left, steps = plan.left(), {}
    for step, module in _MODULE_OF_STEP.items():
        owners = [owner for owner in plan.owners() if owner.endswith(module)]
        if owners and all(owner in left for owner in owners):
            steps[step] = left[owners[0]]
    return steps


def _site_with(site: Site, weights: list[Matrix], gated: bool = False, top_k: int = 0) -> Site:
    formats = tuple(sorted({weight.format for weight in weights} - {"plain"}))
    switches = planner.switches(site.device, site.dtype, weights, gated, top_k)
    return site._replace(switches=switches, formats=formats, is_joint=len(weights) > 1)


def model_in_engine(
    config: dict[str, Any],
    ranks: int,
    device: Device,
    dtype: torch.dtype,
    expert_slices: int | None = None,
    plan: Plan | None = None,
) -> ModelOnRank:
    """One rank's layers, with the kernels that vLLM has for them on `device`.

    Each routed expert is cut into `expert_slices`, by default one for each of the `ranks`.
    """
    site = Site(device, dtype, 1, config["hidden_size"])
    held = matrices_on_rank(config, ranks, expert_slices, plan)
    if "num_experts" in config:
        top_k, experts = config["num_experts_per_tok"], [held[name] for name in _EXPERTS]
        has_kernel = device.type == "cuda" and experts[0].format == "plain"
        mlp = site._replace(experts=config["num_experts"], engine_has_kernel=has_kernel)
        others = [held[name] for name in held if name.startswith("mlp.") and name not in _EXPERTS]
        mlp = _site_with(mlp, experts + others, top_k=top_k)
        routed = _site_with(site, experts, top_k=top_k)
    else:
        mlp = routed = _site_with(site, [held["mlp.gate_up_proj.weight"]], gated=True)
    sizes = [config[f"linear_{size}_dim"] for size in ("key_head", "value_head", "conv_kernel")]
    gdn = gdn_site(device, dtype, site.row, *sizes)
    return ModelOnRank(
        _site_with(site, [held[f"linear_attn.in_proj_{part}.weight"] for part in ("qkvz", "ba")]),
        mlp,
        gdn,
        _site_with(site, [held["lm_head.weight"]]),
        site._replace(row=config["head_dim"]),
        routed.switches,
        why_engine_attends(device, dtype, config["head_dim"]),
        not why_no_rings(gdn),
        _steps_left(plan) if plan else {},
    )
