"""vLLM's side of the sweep: the layers of its Qwen3.5, each built on one backend."""

import gc
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.qwen3_next import Qwen3NextMLP, Qwen3NextSparseMoeBlock
from vllm.models import qwen3_5
from vllm.models.qwen3_5.nvidia.model import Qwen3_5RMSNorm
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import aux_stream, set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from model_patches.tools.op_bench.inputs import Inputs
from model_patches.tools.op_bench.jobs import EPS, Job

_MOST_OVERLAPPED = 256  # tokens for which stock projects GDN's gates on a second stream
_LINEAR_KINDS = "fp8_block_w8a8", "fp8_w8a8", "mixed_precision", "nvfp4_w4a16"
_SECTIONS: dict[str, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    | {"dynamic": {"-:.*shared_expert.*": {}}},
    "fp8_rows": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16},
}


@lru_cache(maxsize=1)
def _engine_config(text: str, dtype: torch.dtype) -> Any:
    with tempfile.TemporaryDirectory(prefix="corex-ops-") as folder:
        Path(folder, "config.json").write_text(text)
        arguments = EngineArgs(
            model=folder,
            dtype=dtype,
            max_model_len=1024,
            max_num_batched_tokens=8192,
            skip_tokenizer_init=True,
            enforce_eager=True,  # The timer makes the graphs, and stock compiles no Qwen3.5 layer.
        )
        # vLLM would start a process to inspect a class that it knows only by name.
        (architecture,) = json.loads(text)["architectures"]
        ModelRegistry.register_model(architecture, getattr(qwen3_5, architecture))
        return arguments.create_engine_config()


@cache
def _start_one_rank(device: torch.device) -> Any:
    """Gives the folder of its store, which must last. One rank has no collective to run."""
    folder = tempfile.TemporaryDirectory(prefix="corex-ops-")
    distributed.init_distributed_environment(1, 0, Path(folder.name, "store").as_uri(), 0, "gloo")
    with set_current_vllm_config(VllmConfig()):  # A dense model's gives the experts no group.
        distributed.ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(device)
    gc.freeze()  # Each later collection would go through all of vLLM's modules.
    return folder


@contextmanager
def on_backends(job: Job, inputs: Inputs, linear: str, experts: str) -> Iterator[Any]:
    """The config of an engine whose model is one rank's share. Layers are made and run inside."""
    text = job.config | {
        n: v // job.ranks for n, v in job.config.items() if "intermediate_size" in n
    }
    text |= {"tie_word_embeddings": False}
    text |= {"quantization_config": _SECTIONS[job.weights]} if job.weights in _SECTIONS else {}
    config = _engine_config(json.dumps(text), inputs.dtype)
    kernels, compilation = config.kernel_config, config.compilation_config
    kernels.linear_backend_per_quant = dict.fromkeys(_LINEAR_KINDS, linear)
    kernels.moe_backend, compilation.fast_moe_cold_start = experts, False
    kernels.ir_op_priority.set_default()
    try:
        with set_current_vllm_config(config), set_forward_context(None, config):
            _start_one_rank(inputs.device)
            yield config
    finally:
        compilation.static_forward_context.clear()  # It holds each MoE block, and so its weights.
        compilation.static_all_moe_layers.clear()


def _fill(name: str, parameter: Tensor, inputs: Inputs) -> None:
    """With values like ours, since a chip's clock depends on the bits that it multiplies."""
    shape, unit = parameter.shape, inputs.hidden**-0.5
    if parameter.dtype == torch.int32:
        parameter.fill_(0x77777777) if "zeros" in name else parameter.random_(-(2**31), None)
    elif parameter.dtype == torch.uint8:
        parameter.random_()
    elif "scale" in name:
        is_of_block = parameter.dtype == torch.float8_e4m3fn  # NVFP4 has a second scale.
        parameter.fill_(1 if is_of_block else unit / (64 if "fp8" in inputs.weights else 4))
    elif parameter.dim() > 1:
        scale = 64 if parameter.dtype == torch.float8_e4m3fn else unit
        parameter.copy_(inputs.random(*shape, scale=scale, dtype=parameter.dtype))


class StockLayer(nn.Module):
    """A job as stock's decoder layer does it. It may overwrite its inputs."""

    def __init__(self, job: Job, inputs: Inputs, router: Tensor | None, config: Any) -> None:
        super().__init__()
        self.job = job.job
        with set_default_torch_dtype(inputs.dtype):
            with inputs.device:
                self._build(job, config)
            for name, parameter in self.named_parameters():
                _fill(name, parameter.data, inputs)
            if router is not None:
                self.body.gate.weight.data.copy_(router)
            process_weights_after_loading(self, config.model_config, inputs.device)

    def _build(self, job: Job, config: Any) -> None:
        text, quantized = config.model_config.hf_text_config, config.quant_config
        # Each MoE block needs a name of its own.
        prefix = f"model.layers.{len(config.compilation_config.static_forward_context)}.mlp"
        options = {"bias": False, "return_bias": False, "prefix": prefix}
        sizes = [matrix.shape[::-1] for matrix in job.matrices().values()]
        self.norm = Qwen3_5RMSNorm(text.hidden_size, EPS)
        if self.job == "moe":
            self.body = Qwen3NextSparseMoeBlock(config, prefix)
        elif self.job == "mlp":
            widths = text.hidden_size, text.intermediate_size
            self.body = Qwen3NextMLP(*widths, "silu", quantized, prefix=prefix)
        else:
            kind = RowParallelLinear if self.job == "out" else ColumnParallelLinear
            self.body = kind(*sizes[0], quant_config=quantized, **options)
        if self.job == "gdn_in":
            self.gates = ColumnParallelLinear(*sizes[1], **options)
            self.stream = aux_stream()
            self.events = [torch.cuda.Event() for _ in range(2)] if self.stream else [None] * 2

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        if self.job == "out":
            return self.body(x)
        # Where the first projection takes FP8, the norm also rounds to that.
        first = None if self.job == "moe" else getattr(self.body, "gate_up_proj", self.body)
        is_gdn = self.job == "gdn_in"
        rounded, normed, _ = self.norm.forward_fused(x, residual, first, write_y=is_gdn)
        x = normed if rounded is None else rounded
        if not is_gdn:
            return self.body(x)
        (start, done), overlaps = self.events, bool(self.stream) and len(normed) <= _MOST_OVERLAPPED
        products = lambda: self.body(x), [lambda: self.gates(normed)]
        return execute_in_parallel(*products, start, [done], [self.stream], enable=overlaps)
