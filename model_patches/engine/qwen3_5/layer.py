"""One decoder layer for CUDA and CPU: stock's parameters and caches, with our forward pass."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.models.qwen3_5 import Qwen3_5Model

from corex_ops import QuantizedWeight
from model_patches import blocks
from model_patches.blocks.projection import EngineLinear, normalize
from model_patches.engine.qwen3_5.adapters import base_weight_of, weight_of
from model_patches.engine.qwen3_5.attention import CorexAttention
from model_patches.engine.qwen3_5.gdn import GdnMixer
from model_patches.engine.qwen3_5.moe import AfterNorm, MoeHalf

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
        # Every tensor-parallel rank keeps all tokens, so the model must not cut them up.
        self.use_attn_reduce_scatter_for_moe = False
        self._moe = MoeHalf(self.mlp, vllm_config) if hasattr(self.mlp, "experts") else None
        self.upcoming_weight: Callable[[], Tensor | QuantizedWeight | None] = lambda: None
        self.next_norm_weight: Callable[[], Tensor | None] = lambda: None
        if layer_type == "linear_attention":
            self._gdn = GdnMixer(self.linear_attn, vllm_config)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | AfterNorm | None,
        positions: Tensor,
        **_: object,
    ) -> tuple[Tensor, Tensor | AfterNorm]:
        if isinstance(residual, AfterNorm):
            x, residual = self._mix(hidden_states, None, positions)[0], residual.stream
        else:
            norm = blocks.InputNorm(residual, self.input_layernorm.weight, self._eps)
            x, residual = self._mix(hidden_states, norm, positions)
        norm = blocks.InputNorm(residual, self.post_attention_layernorm.weight, self._eps)
        x = tensor_model_parallel_all_reduce(x)
        if self._moe:
            return self._moe(x, norm, self.upcoming_weight(), self.next_norm_weight())
        weights = blocks.MlpWeights(weight_of(self.mlp.gate_up_proj), weight_of(self.mlp.down_proj))
        x, residual = blocks.mlp_block(x, weights, norm, static_weights=True)
        return tensor_model_parallel_all_reduce(x), residual

    def first_weight(self) -> Tensor | QuantizedWeight | None:
        is_gdn = self.layer_type == "linear_attention"
        weight = base_weight_of(
            self.linear_attn.in_proj_qkvz if is_gdn else self.self_attn.qkv_proj
        )
        return None if isinstance(weight, EngineLinear) else weight

    def _mix(
        self, x: Tensor, norm: blocks.InputNorm | None, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.layer_type == "linear_attention":
            return self._gdn(x, norm)
        layer = self.self_attn
        sections = getattr(layer.rotary_emb, "mrope_section", None) or ()
        if positions.dim() == 2 and not sections:
            positions = positions[0]
        weights = blocks.AttentionWeights(
            weight_of(layer.qkv_proj),
            layer.q_norm.weight,
            layer.k_norm.weight,
            self._eps,
            weight_of(layer.o_proj),
            layer.rotary_emb.cos_sin_cache,
            sections,
        )
        if isinstance(layer.attn, CorexAttention):
            return layer.attn.mix(x, weights, positions, norm)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # For an FP8 cache vLLM quantizes the query, as a matrix, before it looks at heads.
            return layer.attn(query.flatten(1), key, value)

        return blocks.attention_block(x, weights, positions, attend, norm, static_weights=True)


def hand_over_norms(model: Any) -> None:
    """Lets each layer of a text model take the norm that opens the next one on its rank."""

    def weight_of_norm(index: int) -> Tensor | None:
        # Some drafters read what enters a layer, and say which only after the model is built.
        is_read = index in model.aux_hidden_state_layers
        return None if is_read else model.layers[index].input_layernorm.weight

    for index in range(model.start_layer + 1, model.end_layer):
        model.layers[index - 1].next_norm_weight = partial(weight_of_norm, index)
