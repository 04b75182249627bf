"""Makes the plan for an engine's quantized weights, from its checkpoint and its options."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from model_patches.dispatch.chips import why_fp4_stays_stock
from model_patches.quantization.dialects import FP8_AT_LOAD, completed, read_format
from model_patches.quantization.formats import Format, Scheme, Unread
from model_patches.quantization.plan import Handover, Plan

if TYPE_CHECKING:
    from vllm.config import KernelConfig, ModelConfig, ParallelConfig, VllmConfig

_FP8_AT_LOAD = ("fp8", "fp8_per_tensor", "fp8_per_channel")
# What vLLM calls the methods when the user has not asked for other kernels. People name moe_wna16
# to make a checkpoint load at all.
_METHODS = (
    *("gptq", "auto_gptq", "awq", "auto_awq", "moe_wna16", "inc", "compressed-tensors"),
    *("modelopt", "modelopt_fp4", "modelopt_mixed", *_FP8_AT_LOAD),
)


def expert_slices(parallel: "ParallelConfig") -> int:
    """Into how many slices the ranks cut each routed expert."""
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    return 1 if parallel.enable_expert_parallel else ranks


def runs_vision_tower(model: "ModelConfig") -> bool:
    media = model.multimodal_config
    return bool(media) and any(map(media.get_limit_per_prompt, ("image", "video")))


def format_of(model: "ModelConfig") -> Format:
    from vllm.config.quantization import resolve_quantization_config
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    section, method = model.model_arch_config.quantization_config, model.quantization
    if section is not None and model.quantization_config is None:
        read_file = partial(get_hf_file_to_dict, model=model.model, revision=model.revision)
        return read_format(completed(section, read_file))
    is_fp8 = section is None and method in _FP8_AT_LOAD
    if is_fp8 and model.quantization_config == resolve_quantization_config(method, None):
        return read_format(FP8_AT_LOAD)
    return Unread(f"vLLM quantizes the weights at load ({method})")


def why_experts_stay_stock(config: "VllmConfig") -> str | None:
    backend = config.kernel_config.moe_backend
    is_chosen = config.device_config.device.type == "cuda" and backend not in ("auto", "triton")
    return f"--moe-backend is {backend}" if is_chosen else None


def _why_projections_stay_stock(kernels: "KernelConfig", scheme: Scheme) -> str | None:
    kinds = {  # vLLM's words for the format
        "fp8": ["fp8_w8a8" if scheme.scales_rows else "fp8_block_w8a8", "w8a16_fp8"],
        "int4": ["mixed_precision"],
        "nvfp4": ["nvfp4_w4a4" if scheme.has_fp4_inputs else "nvfp4_w4a16"],
    }[scheme.format]
    overrides = kernels.linear_backend_per_quant or {}
    choices = ((f"the backend for {kind}", overrides[kind]) for kind in kinds if kind in overrides)
    option, backend = next(choices, ("--linear-backend", kernels.linear_backend))
    return None if backend == "auto" else f"{option} is {backend}"


def _handover(config: "VllmConfig") -> Handover:
    method, lora = config.model_config.quantization, config.lora_config
    chosen = None if method in _METHODS else f"--quantization is {method}"
    targets = (lora.target_modules or ["experts"]) if lora else []
    # vLLM adds an adapter's products inside its own kernels for experts.
    is_adapted = any(target.rpartition(".")[2] == "experts" for target in targets)
    adapted = "LoRA may target them (see --lora-target-modules)" if is_adapted else None
    return Handover(
        experts=chosen or why_experts_stay_stock(config) or adapted,
        projections=lambda held: chosen or _why_projections_stay_stock(config.kernel_config, held),
        fp4_inputs=why_fp4_stays_stock(config.device_config.device),
    )


def plan_of(config: "VllmConfig", is_drafter: bool = False) -> Plan:
    model, parallel = config.model_config, config.parallel_config
    source = config.speculative_config.draft_model_config if is_drafter else model
    sizes = model.hf_text_config.to_dict(), parallel.tensor_parallel_size, expert_slices(parallel)
    return Plan(format_of(model), *sizes, tensor_names(source), _handover(config))


def tensor_names(model: "ModelConfig") -> Iterable[str]:
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    return get_safetensors_params_metadata(model.model, revision=model.revision)
