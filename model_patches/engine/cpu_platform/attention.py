"""The attention backend of the CPU platform, which serves every model there."""

from typing import Any

from vllm.v1.attention.backend import MultipleOf

from model_patches.engine.qwen3_5.attention_backend import CorexAttentionBackend


class CpuAttentionBackend(CorexAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]
