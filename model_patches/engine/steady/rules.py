"""Which engines record their decode steps."""

from typing import Any

from model_patches import flags, log

_STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
OUR_WORKER = "model_patches.engine.steady.runner.CorexWorker"
MOST_TOKENS = 64  # The recordings keep the memory of their logits, which vLLM has not counted.


def why_not_our_worker(config: Any) -> str | None:
    """Some executors insist on vLLM's worker."""
    parallel = config.parallel_config
    if not flags._USE_COREX_STEADY_STEPS:
        return "VLLM_USE_COREX_STEADY_STEPS is off"
    if parallel.distributed_executor_backend not in ("uni", "mp"):
        return f"the executor is {parallel.distributed_executor_backend}"
    if parallel.worker_cls not in (_STOCK_WORKER, OUR_WORKER):
        return f"the worker is {parallel.worker_cls}"
    return None


def why_steps_are_not_recorded(config: Any, has_stock_gdn: bool) -> str | None:
    drafting, parallel = config.speculative_config, config.parallel_config
    host_work = {
        "pipeline stages hand each step on": parallel.pipeline_parallel_size > 1,
        "data-parallel ranks agree on each step": parallel.data_parallel_size > 1,
        "vLLM's GDN prefill runs": has_stock_gdn,
        "an encoder connector is on": config.ec_transfer_config,
        "prompt embeddings are on": config.model_config.enable_prompt_embeds,
        "graph metrics are on": config.observability_config.cudagraph_metrics,
        "verification is adaptive": drafting and drafting.enable_adaptive_verification,
        "fast prefill is on": config.cache_config.kv_sharing_fast_prefill,
        "the model pools": config.model_config.runner_type == "pooling",
        "decoding runs in no CUDA graph": not (
            config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        ),
    }
    reasons = (reason for reason, holds in host_work.items() if holds)
    return why_not_our_worker(config) or next(reasons, None)


def say_not_recorded(what: str, reason: str) -> None:
    log.say_once(f"{what} is not played from a recording: {reason}")
