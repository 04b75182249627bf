"""Whether an engine's settings let our layers run, decided before the model is built."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.model_executor.layers.fused_moe.expert_substitution import get_expert_substitution_spec
from vllm.platforms import current_platform

from model_patches.cpu_platform.platform import CorexCpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Entries of a model's config with the values that our layers implement. The first is the default.
_ARCHITECTURE: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "is_causal": (True,),
    "qkv_bias": (False,),
    "layer_scale": (False,),
    "linear_allow_neg_eigval": (False,),
}


def architecture_reasons(text_config: Any) -> Iterator[str]:
    for name, values in _ARCHITECTURE.items():
        if (value := getattr(text_config, name, values[0])) not in values:
            yield f"the model has {name}={value!r}"
    rope = text_config.rope_parameters
    if rope.get("rope_type", "default") not in ("default", "yarn"):
        yield f"the model has rope_type={rope['rope_type']!r}"
    if rope.get("mrope_section") and not rope.get("mrope_interleaved"):
        yield "the model's M-RoPE is not interleaved"
    if text_config.shared_expert_intermediate_size <= 0:
        yield "the model has no shared expert"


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
        f"the weights are quantized ({config.model_config.quantization})": config.quant_config,
        "LoRA is enabled": config.lora_config,
        "speculative decoding is enabled": config.speculative_config,
        "VLLM_BATCH_INVARIANT is on": envs.VLLM_BATCH_INVARIANT,
        "ReplaySSM is enabled": config.cache_config.use_replayssm,
        "weights are offloaded to the CPU": on_gpu
        and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        "tensor parallelism spans several GPUs": on_gpu and parallel.tensor_parallel_size > 1,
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
    return reasons + list(architecture_reasons(config.model_config.hf_text_config))
