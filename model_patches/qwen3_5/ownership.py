"""Whether an engine's settings let our layers run, decided before the model is built."""

from typing import TYPE_CHECKING

from vllm.model_executor.layers.fused_moe.expert_substitution import get_expert_substitution_spec
from vllm.platforms import current_platform

from model_patches import flags
from model_patches.cpu_platform.platform import CorexCpuPlatform
from model_patches.qwen3_5.rules import model_reasons

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DRAFTING_METHODS = ("mtp", "ngram")
# These fill the parameters directly, from files in the layout of vLLM's own kernels.
_SAVED_PARAMETERS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "modelexpress")
_IN_MOE_BLOCK = {"experts", "gate", "shared_expert_gate", "gate_up_proj"}
_IN_MOE_BLOCK |= {"gate_proj", "up_proj", "down_proj"}


def _quantization_conditions(config: "VllmConfig") -> dict[str, object]:
    lora, load_format = config.lora_config, config.load_config.load_format
    backend = config.kernel_config.linear_backend
    targets = lora and (lora.target_modules or _IN_MOE_BLOCK)
    return {
        # An adapted MoE block runs on vLLM's kernels, which need their own layout.
        "LoRA may target a quantized model's MoE block (see --lora-target-modules)": targets
        and config.model_config.is_moe
        and any(target.rpartition(".")[2] in _IN_MOE_BLOCK for target in targets),
        f"--load-format {load_format} holds quantized weights in vLLM's layout": load_format
        in _SAVED_PARAMETERS,
        f"--linear-backend {backend} lays out quantized weights in its own way": backend != "auto",
    }


def reasons_to_stay_stock(config: "VllmConfig") -> list[str]:
    """Each setting that our layers do not serve, apart from a variant of quantization."""
    parallel, offload, on_gpu = (
        config.parallel_config,
        config.offload_config,
        current_platform.is_cuda(),
    )
    backend = config.kernel_config.moe_backend
    lora, drafts = config.lora_config, config.speculative_config
    shares_tokens = parallel.data_parallel_size > 1 and config.model_config.is_moe
    conditions = {
        f"the platform is {type(current_platform).__name__}, which has kernels of its own": not (
            on_gpu or isinstance(current_platform, CorexCpuPlatform)
        ),
        "LoRA is combined with batch invariance": lora and flags._BATCH_INVARIANT,
        # The ranks would disagree on whose MoE block runs, and so on their collectives.
        "LoRA is combined with data parallelism": lora and shares_tokens,
        f"the drafts come from {drafts and drafts.method}": drafts
        and drafts.method not in _DRAFTING_METHODS,
        "verification is adaptive": drafts and drafts.enable_adaptive_verification,
        "ReplaySSM is enabled": config.cache_config.use_replayssm,
        "weights are offloaded to the CPU": on_gpu
        and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        "another process lays out the weights (ipc_cache)": config.load_config.load_format
        == "ipc_cache",
        f"--all2all-backend is {parallel.all2all_backend}": shares_tokens
        and parallel.all2all_backend != "allgather_reducescatter",
        "context parallelism is enabled": parallel.prefill_context_parallel_size > 1
        or parallel.decode_context_parallel_size > 1,
        "experts move between ranks": parallel.enable_eplb or parallel.enable_elastic_ep,
        "micro-batching is enabled": parallel.use_ubatching,
        f"--moe-backend {backend} lays out the experts in its own way": on_gpu
        and backend not in ("auto", "triton"),
        "the routed experts are returned": config.aux_output_config.enable_return_routed_experts,
        "some experts are substituted": get_expert_substitution_spec(config.model_config),
    }
    if config.quant_config:
        conditions |= _quantization_conditions(config)
    reasons = [reason for reason, holds in conditions.items() if holds]
    return reasons + list(model_reasons(config.model_config.hf_text_config))
