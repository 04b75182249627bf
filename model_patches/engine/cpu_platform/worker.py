"""vLLM's CPU worker, with torch layers and defaults that suit a shared machine."""

import os
from functools import cache
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info
from vllm.v1.worker.cpu_worker import CPUWorker

from model_patches.engine import patches
from model_patches.engine.config import local_ranks
from model_patches.engine.cpu_platform import experts, gdn, sampler
from model_patches.log import logger

_GIB = 1 << 30


def _keep_weight(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


@cache
def use_torch_layers() -> None:
    """For every model in the process, none of which has another kernel on this platform."""
    patches.CPU_LINEAR.install(_keep_weight)
    patches.CPU_LM_HEAD.install(_keep_weight)
    experts.UnquantizedFusedMoEMethod.register_oot(experts.TorchExpertsMethod)
    gdn.QwenGatedDeltaNetAttention.register_oot(gdn.TorchGdn)
    # The first GDN layer to be built registers the function of this name as its torch op.
    patches.CPU_GDN.install(gdn.core)


class CorexCpuWorker(CPUWorker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        # vLLM assigns each data-parallel rank NUMA nodes of its own, needless for unbound ones.
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind":
            vllm_config.parallel_config.assigned_physical_gpu_ids = None
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        use_torch_layers()
        patches.CPU_INVARIANCE.install(lambda: None)
        # Unbound ranks would each take every core. The parent disables this call, so it is first.
        if self._local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self._local_ranks))
        super().init_device()

    def load_model(self, *args: Any, **options: Any) -> None:
        super().load_model(*args, **options)
        sampler.draw_with_our_op(self.model_runner.sampler)

    def determine_available_memory(self) -> int:
        given = self.cache_config
        if given.kv_cache_memory_bytes is not None or given.gpu_memory_utilization is not None:
            return super().determine_available_memory()
        # The parent would run a profiling pass and then claim nine tenths of the machine.
        layers = self.get_kv_cache_layer_configs().values()
        longest_sequence = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        free = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory
        size = min(longest_sequence + _GIB, free // (2 * self._local_ranks))
        logger.info("Using %.2f GiB for the KV cache; see --kv-cache-memory-bytes.", size / _GIB)
        return size

    @property
    def _local_ranks(self) -> int:
        return local_ranks(self.parallel_config)
