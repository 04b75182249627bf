"""CUDA graphs for prompts that the GPU would finish before Python had launched them."""

from math import prod
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.config.vllm import OptimizationLevel
from vllm.platforms import current_platform

from model_patches import flags, log
from model_patches.dispatch.chips import generation_with
from model_patches.shapes import weight_shapes

# A Hopper does so many multiply-adds while the host launches one layer.
_WORK_OF_A_LAUNCH = 2e11
_FEWEST, _MOST, _STEP = 1024, 4096, 256  # tokens
_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def tokens_bound_by_the_host(text: dict[str, Any], ranks: int) -> int:
    """On a Hopper. Zero if vLLM's own graphs come close to that."""
    work = 0.0
    for name, shape in weight_shapes(text, ranks).items():
        if name.startswith(("linear_attn.", "mlp.")):
            share = text["num_experts_per_tok"] / shape[0] if ".experts." in name else 1
            work += prod(shape) * share
    tokens = min(int(_WORK_OF_A_LAUNCH / work) // _STEP * _STEP, _MOST)
    return tokens if tokens >= _FEWEST else 0


def _is_left_to_us(config: Any) -> bool:
    """The graphs' memory comes out of the cache, unless that is fixed."""
    graphs, cache = config.compilation_config, config.cache_config
    if any(getattr(graphs, name) is not None for name in _SIZES):
        return False
    if cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override:
        return False
    if isinstance(graphs.cudagraph_mode, CUDAGraphMode):
        return graphs.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    return config.optimization_level >= OptimizationLevel.O2


def _could_cost(config: Any) -> bool:
    from model_patches.engine import rules  # It imports vLLM's layers.

    return any(
        (
            config.lora_config,  # Each size is captured for each count of adapters.
            config.parallel_config.data_parallel_size > 1,  # Graphs pad all ranks to the busiest.
            # FlashAttention splits the keys 32 ways in any step that has a graph.
            rules.reasons_to_stay_stock(config),
            rules.settings_for_stock_attention(config),
            rules.stock_drafter(config),
            not flags._USE_COREX_FUSED_PAGED_PREFILL,
        )
    )


def widen(config: Any) -> None:
    """Before vLLM sizes its graphs."""
    if config.model_config.enforce_eager or not flags._USE_COREX_PROMPT_GRAPHS:
        return
    capability = current_platform.is_cuda() and current_platform.get_device_capability()
    if not (capability and generation_with(tuple(capability)).has_prompt_graphs):
        return
    if not _is_left_to_us(config) or _could_cost(config):
        return
    text = config.model_config.hf_text_config.to_dict()
    if tokens := tokens_bound_by_the_host(text, config.parallel_config.tensor_parallel_size):
        config.compilation_config.max_prefill_cudagraph_capture_tokens = tokens
        log.say_once(f"steps of up to {tokens} tokens get CUDA graphs")
