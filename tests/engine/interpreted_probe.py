"""vLLM's GPU runner on the CPU, with its Triton kernels interpreted. It is slow, but has drafts.

The process needs `TRITON_INTERPRET=1`, and must not have imported vLLM.
"""

from unittest import mock

import torch

with mock.patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True):
    import vllm.triton_utils  # noqa: F401

from vllm.v1.worker import cpu_worker, mamba_utils  # noqa: F401  It stands in for CUDA's streams.

from model_patches.engine.cpu_platform import platform
from model_patches.engine.qwen3_5.gdn_backend import CorexGdnMetadataBuilder
from model_patches.engine.qwen3_5.model import Qwen3_5MoeForCausalLM
from model_patches.engine.qwen3_5.model_state import CorexModelState
from tests.engine.batch_probe import BatchProbe

_Context = mamba_utils.MambaSpecDecodeGPUContext
_start_builder, _find_slots = (
    CorexGdnMetadataBuilder.__init__,
    _Context.compute_aligned_state_indices,
)


def _start_builder_as_on_a_gpu(self, *args, **options):
    _start_builder(self, *args, **options)
    self.supports_update_block_table, self.mamba_aligned_state_indices = True, None
    self.use_full_cuda_graph, size = True, 64
    self.decode_cudagraph_max_bs = size
    for name, buffer in list(vars(self).items()):
        if isinstance(buffer, torch.Tensor):
            setattr(self, name, buffer.new_empty(size, *buffer.shape[1:]))


def _find_slots_anywhere(*args):
    with mock.patch.object(torch.Tensor, "is_xpu", True):
        return _find_slots(*args)


class InterpretedProbe(BatchProbe):
    def __init__(self, model, options):
        platform.refuse_unsupported = lambda _: None
        platform.CorexCpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: False)
        Qwen3_5MoeForCausalLM.get_model_state_cls = lambda _: CorexModelState
        CorexGdnMetadataBuilder.__init__ = _start_builder_as_on_a_gpu
        _Context.compute_aligned_state_indices = _find_slots_anywhere
        # Each tile is a program, which the interpreter would run in turn.
        mamba_utils._TEMPORAL_TILES = 1
        super().__init__(model, options)

    def two_turns(self, prompts, new):
        """Answers, and short ones that go on from those."""
        first = self.answers(prompts, new)
        return first, self.answers([answer["tokens"] for answer in first], 4)

    def slots_for_drafts(self):
        groups = (
            self.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
        )
        return max(getattr(g.manager_config.params, "num_speculative_blocks", 0) for g in groups)
