"""CUDA graphs for prompts that the GPU would finish before Python had launched them."""

from math import prod
from typing import Any

from vllm.platforms import current_platform

from model_patches import flags, log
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


def widen(config: Any) -> None:
    """Before vLLM sizes its graphs. Their memory comes out of the cache, unless that is fixed."""
    graphs, cache = config.compilation_config, config.cache_config
    is_set = any(getattr(graphs, name, True) is not None for name in _SIZES)
    is_set |= bool(cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override)
    if is_set or config.model_config.enforce_eager or config.lora_config:
        return
    if not (flags._USE_COREX_PROMPT_GRAPHS and current_platform.is_cuda()):
        return
    text = config.model_config.hf_text_config.to_dict()
    tokens = tokens_bound_by_the_host(text, config.parallel_config.tensor_parallel_size)
    if tokens and current_platform.is_device_capability(90):
        graphs.max_prefill_cudagraph_capture_tokens = tokens
        log.say_once(f"steps of up to {tokens} tokens get CUDA graphs")
