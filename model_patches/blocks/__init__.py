"""The forward passes of a Qwen3.5 layer. They take tensors, pick ops by flag and import no vLLM."""

from model_patches.blocks.attention import AttentionWeights, attention_block
from model_patches.blocks.gdn import GdnRing, GdnState, GdnWeights, gdn_block
from model_patches.blocks.mlp import MlpWeights, mlp_block
from model_patches.blocks.moe import MoeWeights, moe_block
from model_patches.blocks.paged_attention import CacheScales, PagedDecode
from model_patches.blocks.projection import InputNorm

__all__ = [
    "AttentionWeights",
    "CacheScales",
    "GdnRing",
    "GdnState",
    "GdnWeights",
    "InputNorm",
    "MlpWeights",
    "MoeWeights",
    "PagedDecode",
    "attention_block",
    "gdn_block",
    "mlp_block",
    "moe_block",
]
