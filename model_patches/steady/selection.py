"""Names our worker in the config of each engine that would run Qwen3.5 on vLLM's GPU worker."""

from functools import cache, wraps
from typing import Any

from model_patches import flags
from model_patches.rules.model import ARCHITECTURES

_STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
OUR_WORKER = "model_patches.steady.runner.CorexWorker"


def takes_our_worker(config: Any) -> bool:
    """Ranks agree on each step through the host, and some executors insist on vLLM's worker."""
    model, parallel = config.model_config, config.parallel_config
    is_alone = parallel.distributed_executor_backend == "uni" and parallel.data_parallel_size == 1
    is_ours = model is not None and model.architecture in ARCHITECTURES
    return is_ours and is_alone and parallel.worker_cls == _STOCK_WORKER


@cache
def install() -> None:
    """The platform names its worker after vLLM's last hook for a model's config."""
    from vllm.config import VllmConfig

    finish_config = VllmConfig.__post_init__

    @wraps(finish_config)
    def finish_config_with_worker(config: VllmConfig) -> None:
        finish_config(config)
        if flags._USE_COREX_STEADY_STEPS and takes_our_worker(config):
            config.parallel_config.worker_cls = OUR_WORKER

    VllmConfig.__post_init__ = finish_config_with_worker
