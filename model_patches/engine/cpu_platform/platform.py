"""vLLM's CPU platform, pointed at code that needs neither its kernels nor Triton."""

import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

from model_patches.engine.cpu_platform.limits import refuse_unsupported
from model_patches.log import say_once, warn_once

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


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
        return f"{__package__}.communicator.CorexCpuCommunicator"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from model_patches.engine.cpu_platform.attention import CpuAttentionBackend

        if selected_backend is not None:
            warn_once(f"Ignoring attention backend {selected_backend.name}: there is no GPU.")
        reasons = CpuAttentionBackend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if reasons:
            raise NotImplementedError(
                f"Attention on corex-ops' CPU platform cannot run this model: {', '.join(reasons)}"
            )
        return f"{__package__}.attention.CpuAttentionBackend"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        refuse_unsupported(vllm_config)
        compilation = vllm_config.compilation_config
        if compilation.mode not in (None, CompilationMode.NONE):
            say_once("without a GPU, models run eagerly")  # No warning: a mode is set by default.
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
            parallel.worker_cls = f"{__package__}.worker.CorexCpuWorker"
        # vLLM's automatic binding wants a NUMA node for each rank.
        binding = os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        if binding != "nobind" and parallel.distributed_executor_backend == "uni":
            parallel.distributed_executor_backend = "mp"  # Threads are bound as a worker starts.
        # A forked child hangs in OpenMP once its parent has used it.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
