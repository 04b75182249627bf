"""vLLM's CPU platform, pointed at code that needs neither its kernels nor Triton."""

import os
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

from model_patches.engine.cpu_platform.limits import refuse_unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

# Only loggers under "vllm" reach vLLM's log.
logger = init_logger("vllm.corex.cpu_platform")

_WORKER = "model_patches.engine.cpu_platform.worker.CorexCpuWorker"
_ATTENTION = "model_patches.engine.cpu_platform.attention.CpuAttentionBackend"
_COMMUNICATOR = "model_patches.engine.cpu_platform.communicator.CorexCpuCommunicator"


class CorexCpuPlatform(CpuPlatform):
    """vLLM builds this while it is still being imported, so methods import what they use."""

    runs_corex_layers = True
    # Inductor needs a C++ compiler, and its cache gives wrong values on another kind of CPU.
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        super().__init__()
        # vLLM takes an empty list for a GPU that Ray will reveal later, and keeps Triton on.
        # "-1" hides the same devices. vLLM resolves the platform before it makes that choice.
        if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    @classmethod
    def import_kernels(cls) -> None:
        from model_patches.engine.cpu_platform.runner_ops import register_runner_ops

        register_runner_ops()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return _COMMUNICATOR

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from model_patches.engine.cpu_platform.attention import CpuAttentionBackend

        if selected_backend is not None:
            logger.warning_once(
                "Ignoring attention backend %s: without a GPU, attention runs in torch.",
                selected_backend.name,
            )
        reasons = CpuAttentionBackend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if reasons:
            raise NotImplementedError(
                f"Attention on corex-ops' CPU platform cannot run this model: {', '.join(reasons)}"
            )
        return _ATTENTION

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        refuse_unsupported(vllm_config)
        compilation = vllm_config.compilation_config
        if compilation.mode not in (None, CompilationMode.NONE):
            logger.warning_once("Ignoring the compilation mode: without a GPU, models run eagerly.")
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        # With custom ops off, vLLM's layers take their torch form instead of calling a kernel.
        compilation.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # The parent's version demands triton-cpu on x86, overrides the GDN state's dtype to suit
        # its kernels, and adds a worker process to preload libraries for them.
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            vllm_config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30

        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = _WORKER
        # vLLM's automatic binding wants a NUMA node for each rank.
        binding = os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        if binding != "nobind" and parallel.distributed_executor_backend == "uni":
            parallel.distributed_executor_backend = "mp"  # Threads are bound as a worker starts.
        # A forked child hangs in OpenMP once its parent has used it.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
