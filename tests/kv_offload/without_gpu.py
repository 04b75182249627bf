"""Stand-ins for what vLLM's offloading asks of CUDA, so that its classes run on CPU tensors."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from vllm.v1.kv_offload.cpu import gpu_worker, shared_offload_region
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class Finished:
    """A stream or an event whose work is always done, as the CPU's is."""

    def __init__(self, **_):
        self.wait_stream = self.wait_event = self.record = self.synchronize = lambda *_: None
        self.query = lambda: True
        self.elapsed_time = lambda _: 1.0


def copy_by_address(sources, destinations, sizes, **_):
    for copy in zip(destinations.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


def stand_in_for_cuda(patch):
    platform = SimpleNamespace(
        Stream=Finished,
        current_stream=Finished,
        stream=nullcontext,
        is_cuda_alike=lambda: False,
    )
    patch.setattr(gpu_worker, "current_platform", platform)
    patch.setattr(torch, "Event", Finished)
    patch.setattr(gpu_worker, "_select_swap_blocks_fn", lambda *_: copy_by_address)
    patch.setattr(gpu_worker, "_new_descriptor_buffers", lambda n: torch.empty(3, n).long())
    patch.setattr(gpu_worker, "PIN_MEMORY", True)
    patch.setattr(gpu_worker, "host_register", lambda *_: True)
    patch.setattr(shared_offload_region, "host_unregister", lambda _: None)
    patch.setattr(CPUOffloadingSpec, "_uses_shared_region", lambda _: True)
