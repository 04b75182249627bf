"""A model's sizes on one rank, as the rules take them. The engine and `doctor` both ask here."""

from typing import Any, NamedTuple

import torch

from model_patches.quantization.plan import Plan
from model_patches.rules.attention import why_engine_attends
from model_patches.rules.config import padded_vocabulary
from model_patches.rules.table import Site


class ModelOnRank(NamedTuple):
    """The sites of one rank's layers. Their token counts are filled in later."""

    projections: Site  # a GDN layer's input projections stand for all
    mlp: Site  # the MoE block's, or with no experts a dense model's gate and up projection
    gdn: Site
    lm_head: Site
    attention: Site
    engine_attends: str | None  # why vLLM's backend attends, if it does
    verifies_drafts: bool = False


def first_expert_of_rank(experts: int, rank: int, ranks: int) -> int:
    """vLLM gives each rank a run of experts, and the first ranks one more if need be."""
    return rank * (experts // ranks) + min(rank, experts % ranks)


def gdn_site(
    device: torch.device, dtype: torch.dtype, hidden: int, key_size: int, value_size: int, taps: int
) -> Site:
    # vLLM's chunked kernels need a GPU, and refuse fp32.
    has_kernel = device.type == "cuda" and dtype != torch.float32
    site = Site(device, dtype, 1, hidden, engine_has_kernel=has_kernel)
    return site._replace(key_size=key_size, value_size=value_size, taps=taps)


def _mlp_site(site: Site, config: dict[str, Any], ranks: int, expert_slices: int) -> Site:
    if "num_experts" not in config:
        return site._replace(outputs=(2 * config["intermediate_size"] // ranks,))
    shared = config["shared_expert_intermediate_size"] // ranks
    return site._replace(
        widths=(config["moe_intermediate_size"] // expert_slices, shared),
        experts=config["num_experts"],
        engine_has_kernel=site.device.type == "cuda",
        top_k=config["num_experts_per_tok"],
    )


def _with_formats(model: ModelOnRank, plan: Plan) -> ModelOnRank:
    has_kernel = model.mlp.engine_has_kernel and not plan.formats("experts")
    in_mlp = plan.formats("experts", "gate_up_proj", "down_proj")
    in_mixers = plan.formats("in_proj_qkvz", "in_proj_ba", "out_proj", "qkv_proj", "o_proj")
    return model._replace(
        projections=model.projections._replace(formats=in_mixers),
        mlp=model.mlp._replace(formats=in_mlp, engine_has_kernel=has_kernel),
    )


def model_in_engine(
    config: dict[str, Any],
    ranks: int,
    device: torch.device,
    dtype: torch.dtype,
    expert_slices: int | None = None,
    plan: Plan | None = None,
) -> ModelOnRank:
    """One rank's layers, with the kernels that vLLM has for them on `device`.

    Each routed expert is cut into `expert_slices`, by default one for each of the `ranks`.
    """
    site = Site(device, dtype, 1, config["hidden_size"])
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    key_heads, heads = (config[f"linear_num_{kind}_heads"] // ranks for kind in ("key", "value"))
    model = ModelOnRank(
        site._replace(outputs=(2 * key_heads * key_size + 2 * heads * value_size, 2 * heads)),
        _mlp_site(site, config, ranks, expert_slices or ranks),
        gdn_site(device, dtype, site.row, key_size, value_size, config["linear_conv_kernel_dim"]),
        site._replace(outputs=(padded_vocabulary(config) // ranks,)),
        site._replace(row=config["head_dim"]),
        why_engine_attends(device, dtype, config["head_dim"]),
    )
    return _with_formats(model, plan) if plan else model
