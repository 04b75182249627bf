"""Whether an engine's settings let our layers run, decided before the model is built."""

from typing import TYPE_CHECKING

from vllm import envs
from vllm.model_executor.layers.fused_moe.expert_substitution import get_expert_substitution_spec
from vllm.platforms import current_platform

from model_patches.cpu_platform.platform import CorexCpuPlatform
from model_patches.qwen3_5.rules import model_reasons

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def reasons_to_stay_stock(config: "VllmConfig") -> list[str]:
    """Each setting that our layers do not serve. vLLM's own layers then run, unchanged."""
    parallel, offload, on_gpu = (
        config.parallel_config,
        config.offload_config,
        current_platform.is_cuda(),
    )
    backend = config.kernel_config.moe_backend
    conditions = {
        f"the platform is {type(current_platform).__name__}, which has kernels of its own": not (
            on_gpu or isinstance(current_platform, CorexCpuPlatform)
        ),
        "LoRA is enabled": config.lora_config,
        "speculative decoding is enabled": config.speculative_config,
        "ReplaySSM is enabled": config.cache_config.use_replayssm,
        "weights are offloaded to the CPU": on_gpu
        and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        "another process lays out the weights (ipc_cache)": config.load_config.load_format
        == "ipc_cache",
        "data parallelism is enabled": parallel.data_parallel_size > 1,
        "context parallelism is enabled": parallel.prefill_context_parallel_size > 1,
        "expert parallelism is enabled": parallel.enable_expert_parallel or parallel.enable_eplb,
        "micro-batching is enabled": parallel.use_ubatching,
        f"--moe-backend {backend} lays out the experts in its own way": on_gpu
        and backend not in ("auto", "triton"),
        "the routed experts are returned": config.aux_output_config.enable_return_routed_experts,
        "some experts are substituted": get_expert_substitution_spec(config.model_config),
    }
    reasons = [reason for reason, holds in conditions.items() if holds]
    model = config.model_config
    quantization = str(model.quantization) if config.quant_config else None
    settings = quantization, parallel.tensor_parallel_size, on_gpu, envs.VLLM_BATCH_INVARIANT
    return reasons + list(model_reasons(model.hf_text_config, *settings))
