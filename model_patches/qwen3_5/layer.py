"""One decoder layer for CUDA and CPU: stock's parameters and caches, with our forward pass."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.models.qwen3_5 import Qwen3_5Model

from model_patches import blocks
from model_patches.blocks.projection import normalize
from model_patches.qwen3_5.gdn import GdnMixer

# vLLM has a model file for each platform, and exports the model but not its layer.
STOCK_MODULE: Any = sys.modules[Qwen3_5Model.__module__]


class CorexRmsNorm(STOCK_MODULE.Qwen3_5RMSNorm):
    """Runs as the model's last norm. On a GPU stock's needs Triton, and refuses float32."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor] | Tensor:
        normed, total = normalize(x, blocks.InputNorm(residual, self.weight, self.variance_epsilon))
        return normed if residual is None else (normed, total)


class CorexDecoderLayer(STOCK_MODULE.Qwen3_5DecoderLayer):
    """Reads its parameters on every call: loading may replace them, and no copy is kept."""

    def __init__(self, vllm_config: VllmConfig, layer_type: str, prefix: str = "") -> None:
        super().__init__(vllm_config, layer_type, prefix)
        config = vllm_config.model_config.hf_text_config
        self._eps = config.rms_norm_eps
        self._top_k = config.num_experts_per_tok
        self._renormalize = getattr(config, "norm_topk_prob", True)
        self._is_sharded = vllm_config.parallel_config.tensor_parallel_size > 1
        self.upcoming_weight: Callable[[], Tensor | None] = lambda: None
        if layer_type == "linear_attention":
            self._gdn = GdnMixer(self.linear_attn, vllm_config)

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None, positions: Tensor, **_: object
    ) -> tuple[Tensor, Tensor]:
        norm = blocks.InputNorm(residual, self.input_layernorm.weight, self._eps)
        if self.layer_type == "linear_attention":
            x, residual = self._gdn(hidden_states, norm)
        else:
            x, residual = self._attention(hidden_states, norm, positions)
        norm = blocks.InputNorm(residual, self.post_attention_layernorm.weight, self._eps)
        engine = self.mlp if x.is_cuda else None
        x, residual = blocks.moe_block(
            self._whole(x),
            self.moe_weights(),
            norm,
            engine=engine,
            static_weights=True,
            upcoming=self.upcoming_weight(),
            padding=get_moe_padding_mask(len(x)),
        )
        return self._whole(x), residual

    def first_weight(self) -> Tensor:
        is_gdn = self.layer_type == "linear_attention"
        return (self.linear_attn.in_proj_qkvz if is_gdn else self.self_attn.qkv_proj).weight

    def _whole(self, x: Tensor) -> Tensor:
        return tensor_model_parallel_all_reduce(x) if self._is_sharded else x

    def moe_weights(self) -> blocks.MoeWeights:
        mlp = self.mlp
        experts, shared = mlp.experts.routed_experts, mlp.shared_expert
        return blocks.MoeWeights(
            mlp.gate.weight,
            experts.w13_weight,
            experts.w2_weight,
            self._top_k,
            (mlp.shared_expert_gate.weight, shared.gate_up_proj.weight, shared.down_proj.weight),
            self._renormalize,
        )

    def _attention(
        self, x: Tensor, norm: blocks.InputNorm, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        layer = self.self_attn
        sections = getattr(layer.rotary_emb, "mrope_section", None) or ()
        if positions.dim() == 2 and not sections:
            positions = positions[0]
        weights = blocks.AttentionWeights(
            layer.qkv_proj.weight,
            layer.q_norm.weight,
            layer.k_norm.weight,
            self._eps,
            layer.o_proj.weight,
            layer.rotary_emb.cos_sin_cache,
            sections,
        )

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # For an FP8 cache vLLM quantizes the query, as a matrix, before it looks at heads.
            return layer.attn(query.flatten(1), key, value)

        return blocks.attention_block(x, weights, positions, attend, norm, static_weights=True)
