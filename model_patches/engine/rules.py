"""The settings of an engine that keep a part of it vLLM's own. Asked before the model is built."""

from typing import Any

import torch
from vllm.config import CompilationMode, KVTransferConfig, VllmConfig
from vllm.model_executor.layers.fused_moe.expert_substitution import get_expert_substitution_spec
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.platforms import current_platform
from vllm.v1.attention.selector import get_attn_backend

from model_patches import flags
from model_patches.dispatch.attention import why_engine_attends
from model_patches.dispatch.chips import are_unlike
from model_patches.dispatch.gdn import why_no_rings
from model_patches.dispatch.model import model_reasons
from model_patches.engine.config import local_ranks
from model_patches.engine.quantization.planning import why_experts_stay_stock
from model_patches.engine.qwen3_5.attention_backend import FP8_CACHES
from model_patches.engine.qwen3_5.gdn_rings import MOST_DRAFTS
from model_patches.sites import gdn_site

_LOOKUPS = ("ngram", "ngram_gpu", "suffix")
_DRAFTERS = ("dflash", "dspark", "dfly", "eagle", "eagle3", "draft_model", "extract_hidden_states")
# Any other may ask more of the target than to verify drafts and to show its hidden states.
_DRAFTING_METHODS = ("mtp", *_LOOKUPS, *_DRAFTERS)
OWN_LOADERS = ("gguf", "bitsandbytes")  # which rename and reshape tensors before a model sees them
# These fill the parameters directly, from files in the layout of vLLM's own kernels.
_SAVED_PARAMETERS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "modelexpress")


def _has_unlike_gpus(parallel: Any) -> bool:
    """Among this node's ranks."""
    if (ranks := local_ranks(parallel)) == 1:
        return False
    found = map(
        current_platform.get_device_capability, range(min(ranks, torch.cuda.device_count()))
    )
    return are_unlike(tuple(capability) for capability in found if capability)


def reasons_to_stay_stock(config: VllmConfig) -> list[str]:
    """Each setting that our layers do not serve."""
    parallel, offload, on_gpu = (
        config.parallel_config,
        config.offload_config,
        current_platform.is_cuda(),
    )
    load_format, quantization = config.load_config.load_format, config.model_config.quantization
    lora, drafts = config.lora_config, config.speculative_config
    method = drafts and (getattr(drafts, "custom_method", None) or drafts.method)
    shares_tokens = parallel.data_parallel_size > 1 and config.model_config.is_moe
    conditions = {
        f"the platform is {type(current_platform).__name__}, which has kernels of its own": not (
            on_gpu or getattr(current_platform, "runs_corex_layers", False)
        ),
        "the ranks' GPUs have different defaults": on_gpu and _has_unlike_gpus(parallel),
        "LoRA is combined with batch invariance": lora and flags._BATCH_INVARIANT,
        # The ranks would disagree on whose MoE block runs, and so on their collectives.
        "LoRA is combined with data parallelism": lora and shares_tokens,
        f"the drafts come from {method}": drafts and method not in _DRAFTING_METHODS,
        "weights are offloaded to the CPU": on_gpu
        and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        "another process lays out the weights (ipc_cache)": load_format == "ipc_cache",
        "peer engines exchange laid-out weights": getattr(config, "model_share_config", None),
        f"--all2all-backend is {parallel.all2all_backend}": shares_tokens
        and parallel.all2all_backend != "allgather_reducescatter",
        "context parallelism is enabled": parallel.prefill_context_parallel_size > 1
        or parallel.decode_context_parallel_size > 1,
        "experts move between ranks": parallel.enable_eplb or parallel.enable_elastic_ep,
        "torch.compile traces the whole model": on_gpu
        and config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE,
        "micro-batching is enabled": parallel.use_ubatching,
        f"--load-format {load_format} holds quantized weights in vLLM's layout": config.quant_config
        and load_format in _SAVED_PARAMETERS,
        f"{quantization} has a loader of its own": quantization in OWN_LOADERS,
        "the routed experts are returned": config.aux_output_config.enable_return_routed_experts,
        "some experts are substituted": get_expert_substitution_spec(config.model_config),
    }
    reasons = [reason for reason, holds in conditions.items() if holds]
    return reasons + list(model_reasons(config.model_config.hf_text_config))


def why_plain_experts_stay_stock(config: VllmConfig) -> str | None:
    """In a quantized model the option is there for the quantized experts."""
    is_plain_moe = config.model_config.is_moe and not config.quant_config
    return why_experts_stay_stock(config) if is_plain_moe else None


def _is_offloading_connector(transfer: KVTransferConfig) -> bool:
    """Whether the connector is vLLM's own for offloading, and not another of that name."""
    return transfer.kv_connector == "OffloadingConnector" and not transfer.kv_connector_module_path


def settings_for_stock_attention(config: VllmConfig) -> list[str]:
    model, cache, chosen = config.model_config, config.cache_config, config.attention_config
    own_formats = ("auto", str(model.dtype).removeprefix("torch."), *FP8_CACHES)
    conditions = {
        "an attention backend was chosen": (
            chosen.backend or chosen.backend_per_kind or chosen.flash_attn_version
        ),
        f"the KV cache is {cache.cache_dtype}": cache.cache_dtype not in own_formats,
        "attention has a sliding window": cache.sliding_window or model.rswa_window,
        "attention is not causal": chosen.use_non_causal or model.is_mm_prefix_lm,
        # Our direct path skips a connector's hooks for each layer. The offloading one's are empty.
        "a KV connector is enabled": config.kv_transfer_config
        and not _is_offloading_connector(config.kv_transfer_config),
    }
    return [reason for reason, holds in conditions.items() if holds]


def why_attention_stays_stock(config: VllmConfig) -> str | None:
    """Why this engine's text layers keep vLLM's attention layer and backend, or None."""
    if reasons := settings_for_stock_attention(config):
        return "; ".join(reasons)
    model, cache = config.model_config, config.cache_config
    device, head_size = config.device_config.device, model.get_head_size()

    def engine_has_tuned_kernel() -> bool:
        backend = get_attn_backend(head_size, model.dtype, cache.cache_dtype)
        return backend.get_name() in ("FLASH_ATTN", "FLASHINFER")

    return why_engine_attends(device, model.dtype, head_size, engine_has_tuned_kernel)


def why_states_stay_plain(config: VllmConfig) -> str | None:
    """Why our GDN layers keep no rings, and so write their states on every step. Or None."""
    model, cache, device = config.model_config, config.cache_config, config.device_config.device
    text, drafts = model.hf_text_config, config.num_speculative_tokens
    sizes = text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim
    site = gdn_site(device, model.dtype, text.hidden_size, *sizes)
    dtypes = mamba_utils.MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        model.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )
    conditions = {
        "a KV connector is enabled": config.kv_transfer_config,
        "the convolution's state is not in the model's dtype": dtypes[0] != model.dtype,
        "the recurrent state is not float32": dtypes[1] != torch.float32,
        f"there are over {MOST_DRAFTS} drafts": drafts > MOST_DRAFTS,
        "this vLLM cannot move a ring beside drafts": drafts
        and not hasattr(mamba_utils, "get_positional_copy_spec"),
    }
    reasons = (reason for reason, holds in conditions.items() if holds)
    return why_no_rings(site) or next(reasons, None)


def stock_drafter(config: VllmConfig) -> str | None:
    """Says what of the drafter is vLLM's own beside our layers, if any of its model is."""
    drafts = config.speculative_config
    if drafts and drafts.method in _DRAFTERS:
        return f"the drafter ({drafts.method}) runs on vLLM's layers"
    if drafts and drafts.method == "mtp" and drafts.attention_backend:
        return "the MTP drafter has vLLM's attention, since its backend was chosen"
    return None


def why_head_stays_stock(config: VllmConfig) -> str | None:
    model = config.model_config
    return None if model.head_dtype == model.dtype else f"head_dtype is {model.head_dtype}"
