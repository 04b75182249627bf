"""vLLM's GPU runner on the CPU, with its Triton kernels interpreted. It is slow, but has drafts.

The process needs `TRITON_INTERPRET=1`, and must import this before vLLM.
"""

from unittest import mock

import torch

with mock.patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True):
    import vllm.triton_utils

import vllm._custom_ops
from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker import cpu_worker, mamba_utils  # noqa: F401  It stands in for CUDA's streams.
from vllm.v1.worker.gpu import model_runner

from model_patches.engine.cpu_platform import platform
from model_patches.engine.qwen3_5.gdn_backend import CorexGdnMetadataBuilder
from model_patches.engine.qwen3_5.model import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM
from model_patches.engine.qwen3_5.model_state import CorexModelState

_Context, _Platform = mamba_utils.MambaSpecDecodeGPUContext, platform.CorexCpuPlatform
_start_builder, _find_slots, _our_backend = (
    CorexGdnMetadataBuilder.__init__,
    _Context.compute_aligned_state_indices,
    _Platform.get_attn_backend_cls,
)


def _start_builder_as_on_a_gpu(self, *args, **options):
    _start_builder(self, *args, **options)
    self.supports_update_block_table, self.mamba_aligned_state_indices = True, None
    self.use_full_cuda_graph, size = True, 128
    self.decode_cudagraph_max_bs = size
    for name, buffer in list(vars(self).items()):
        if isinstance(buffer, torch.Tensor):
            setattr(self, name, buffer.new_empty(size, *buffer.shape[1:]))


def _find_slots_anywhere(*args):
    with mock.patch.object(torch.Tensor, "is_xpu", True):
        return _find_slots(*args)


def _chosen_backend(selected, *args, **options):
    return selected.get_path() if selected else _our_backend(selected, *args, **options)


def _rms_norm(out, x, weight, eps):
    """DFlash calls these two CUDA kernels directly. This one may have a weight for each layer."""
    weight = weight if weight.dim() == 1 else weight[:, None, None]
    out.copy_(torch.rms_norm(x, x.shape[-1:], eps=eps) * weight)


def _rotate(positions, query, _key, head_size, table, is_neox):
    sizes = head_size, table.shape[1]
    query.copy_(RotaryEmbedding.forward_static(positions, query, None, *sizes, table, is_neox)[0])


def install():
    platform.refuse_unsupported = lambda _: None
    _Platform.uses_standalone_cpu_model_runner = staticmethod(lambda: False)
    _Platform.get_attn_backend_cls = staticmethod(_chosen_backend)
    for target in Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM:
        target.get_model_state_cls = lambda _: CorexModelState
    CorexGdnMetadataBuilder.__init__ = _start_builder_as_on_a_gpu
    _Context.compute_aligned_state_indices = _find_slots_anywhere
    # Each tile is a program, which the interpreter would run in turn.
    mamba_utils._TEMPORAL_TILES = 1
    torch.cuda.get_device_capability = lambda _=None: (9, 0)  # Triton's attention asks.
    vllm._custom_ops.rms_norm, vllm._custom_ops.rotary_embedding = _rms_norm, _rotate
    # Adaptive verification wants CUDA graphs, to time them.
    VllmConfig._validate_adaptive_verification = lambda _: None
    model_runner.resolve_adaptive_cudagraph_mode = lambda mode, **_: mode
