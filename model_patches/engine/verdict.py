"""Whether our layers serve an engine, and which parts. The model and `doctor` both ask here."""

from types import SimpleNamespace
from typing import NamedTuple

from vllm.config import VllmConfig

from corex_ops.support import why_no_kernels
from model_patches import flags
from model_patches.dispatch.chips import why_chip_stays_stock
from model_patches.dispatch.gdn import SLOWER_ON_CPU
from model_patches.dispatch.steps import InvarianceError, explain
from model_patches.dispatch.table import ENGINE
from model_patches.engine.quantization.planning import expert_slices
from model_patches.engine.quantization.vllm_config import CorexQuantConfig, RefusedConfig
from model_patches.engine.rules import (
    reasons_to_stay_stock,
    stock_drafter,
    why_attention_stays_stock,
    why_head_stays_stock,
    why_plain_experts_stay_stock,
    why_states_stay_plain,
)
from model_patches.engine.steady.rules import why_not_our_worker, why_steps_are_not_recorded
from model_patches.quantization.names import GDN_GATES
from model_patches.quantization.plan import on_vllms_kernels
from model_patches.sites import ModelOnRank, model_in_engine

WHOLE_DRAFT_HEAD = "each draft reads the whole LM head"
LORA_TARGETS = "in a batch with an adapter, LoRA's targets run on vLLM's kernels"


class Verdict(NamedTuple):
    reasons: list[str]  # why every layer stays vLLM's own
    is_fallback: bool  # and not the user's choice of a setting or a checkpoint
    quantized: CorexQuantConfig | None


def _why_gates_stay_stock(config: VllmConfig, quantized: CorexQuantConfig | None) -> str | None:
    """Our layers cut GDN's gates among ranks, which would cut the words of such a format."""
    if not quantized or config.parallel_config.tensor_parallel_size == 1:
        return None
    if not any(owner.endswith(GDN_GATES) for owner in quantized.plan.left()):
        return None
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    layer = SimpleNamespace(gqa_interleaved_layout=False)
    if gdn.QwenGatedDeltaNetAttention.maybe_disable_tp(layer, config.quant_config):
        return "GDN's gates are in a format that our kernels lack, and that no rank may cut"
    return None


def judge(config: VllmConfig, is_drafter: bool = False) -> Verdict:
    device, reasons = config.device_config.device, reasons_to_stay_stock(config)
    quantized = config.quant_config and CorexQuantConfig(config, is_drafter)
    on_gpu = device.type == "cuda"
    if not isinstance(config.quant_config, RefusedConfig):  # Then only ours can run it.
        reasons += filter(None, [why_chip_stays_stock(device)])
    reasons += filter(None, [_why_gates_stay_stock(config, quantized)])
    missing = why_no_kernels(device) if on_gpu and not reasons else None
    reasons += filter(None, [missing])
    if flags._BATCH_INVARIANT and not reasons:
        cause = why_attention_stays_stock(config) or why_head_stays_stock(config)
        cause = cause or next(iter(left_to_vllm(config, quantized)), None)
        reasons += [f"{cause}, and ours are invariant only as a whole"] if cause else []
    # On a GPU vLLM's layers are invariant too, or say that they are not.
    if flags._BATCH_INVARIANT and reasons and not on_gpu:
        cause = "; ".join(reasons)
        raise InvarianceError(f"VLLM_BATCH_INVARIANT needs corex-ops' layers, but {cause}")
    return Verdict(reasons, missing is not None, quantized)


def stock_experts(config: VllmConfig) -> str | None:
    reason = why_plain_experts_stay_stock(config)
    return reason and f"vLLM's kernels run the MoE blocks: {reason}"


def left_to_vllm(config: VllmConfig, quantized: CorexQuantConfig | None) -> list[str]:
    """Says which modules with weights keep vLLM's method inside our layers."""
    if quantized:
        return on_vllms_kernels(quantized.plan.left())
    return list(filter(None, [stock_experts(config)]))


def sites_of(config: VllmConfig, quantized: CorexQuantConfig | None) -> ModelOnRank:
    device, model = config.device_config.device, config.model_config
    parallel, plan = config.parallel_config, quantized.plan if quantized else None
    text, ranks = model.hf_text_config.to_dict(), parallel.tensor_parallel_size
    sites = model_in_engine(text, ranks, device, model.dtype, expert_slices(parallel), plan)
    sites = sites._replace(verifies_drafts=config.speculative_config is not None)
    sites = sites._replace(keeps_rings=not why_states_stay_plain(config))
    if reason := why_plain_experts_stay_stock(config):
        sites = sites._replace(engine_runs={"MoE block": reason})
    if parallel.data_parallel_size > 1:
        sites = sites._replace(mlp=sites.mlp._replace(engine_has_kernel=False))
    if device.type == "cuda":
        sites = sites._replace(engine_attends=why_attention_stays_stock(config))
    return sites


def why_not_recorded(config: VllmConfig) -> str | None:
    """None also without a GPU, where there is no launch to spare."""
    if config.device_config.device.type != "cuda":
        return None
    prefill, _ = explain("GDN prefill", sites_of(config, None).gdn)
    return why_steps_are_not_recorded(config, prefill == ENGINE)


def plain_states(config: VllmConfig) -> str | None:
    reason = why_states_stay_plain(config)
    if reason in (None, SLOWER_ON_CPU):
        return None
    return f"GDN states are written on every step: {reason}"


def whole_draft_head(config: VllmConfig) -> str | None:
    """The cheap head comes with our worker, whose drafter logs any reasons of its own."""
    drafts, device = config.speculative_config, config.device_config.device
    if not drafts or drafts.method != "mtp" or device.type != "cuda":
        return None
    reason = why_not_our_worker(config)
    return reason and f"{WHOLE_DRAFT_HEAD}: {reason}"


def shortfalls(config: VllmConfig) -> list[str]:
    """What an engine on our layers goes without, beyond what its paths show."""
    head, recording = why_head_stays_stock(config), why_not_recorded(config)
    parts = [
        head and f"the LM head runs on vLLM's kernels: {head}",
        config.lora_config and LORA_TARGETS,
        stock_drafter(config),
        whole_draft_head(config),
        plain_states(config),
        recording and f"a decode step is not played from a recording: {recording}",
    ]
    return list(filter(None, parts))
