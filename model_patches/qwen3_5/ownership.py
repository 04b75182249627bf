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


def reasons_to_stay_stock(config: "VllmConfig") -> list[str]:
    """Each setting that our layers do not serve. vLLM's own layers then run, unchanged."""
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
    reasons = [reason for reason, holds in conditions.items() if holds]
    model = config.model_config
    quantization = str(model.quantization) if config.quant_config else None
    return reasons + list(model_reasons(model.hf_text_config, quantization))
