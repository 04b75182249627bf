"""One decoder layer for CUDA and CPU: stock's parameters and caches, with our forward pass."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.models.qwen3_5 import Qwen3_5Model

from corex_ops import QuantizedWeight
from model_patches import blocks
from model_patches.blocks.projection import EngineLinear, normalize
from model_patches.engine.qwen3_5.adapters import base_weight_of, weight_of
from model_patches.engine.qwen3_5.attention import CorexAttention
from model_patches.engine.qwen3_5.gdn import GdnMixer
from model_patches.engine.qwen3_5.moe import MoeHalf
from model_patches.engine.qwen3_5.ranks import AfterNorm, Ranks, summed

# vLLM has a model file for each platform, and exports the model but not its layer.
STOCK_MODULE: Any = sys.modules[Qwen3_5Model.__module__]

_Block = Callable[[Tensor, blocks.InputNorm | None], tuple[Tensor, Tensor]]


class CorexRmsNorm(STOCK_MODULE.Qwen3_5RMSNorm):
    """Runs as the model's last norm. On a GPU stock's needs Triton, and refuses float32."""

    def forward(
        self, x: Tensor, residual: Tensor | AfterNorm | None = None
    ) -> tuple[Tensor, Tensor] | Tensor:
        if isinstance(residual, AfterNorm):
            return x, residual.stream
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
        self._ranks = Ranks(vllm_config.parallel_config)
        self._moe = MoeHalf(self.mlp, vllm_config) if hasattr(self.mlp, "experts") else None
        self.upcoming_weight: Callable[[], Tensor | QuantizedWeight | None] = lambda: None
        self.next_norm: Callable[[], CorexRmsNorm | None] = lambda: None
        if layer_type == "linear_attention":
            self._gdn = GdnMixer(self.linear_attn, vllm_config)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | AfterNorm | None,
        positions: Tensor,
        **_: object,
    ) -> tuple[Tensor, Tensor | AfterNorm]:
        mix, middle = partial(self._mix, positions=positions), self.post_attention_layernorm
        x, stream = self._half(mix, hidden_states, residual, self.input_layernorm)
        if self._moe:  # Its router takes the norm.
            norm = blocks.InputNorm(stream, middle.weight, self._eps)
            upcoming = self.upcoming_weight() if x.is_cuda else None
            return self._moe(summed(x), norm, upcoming, self.next_norm())
        x, stream = self._half(self._mlp, *self._ranks.before_norm(x, stream, middle), middle)
        return self._ranks.before_norm(x, stream, self.next_norm())

    def _half(
        self, block: _Block, x: Tensor, residual: Tensor | AfterNorm | None, norm: CorexRmsNorm
    ) -> tuple[Tensor, Tensor]:
        """This rank's part of the block's output, and the residual stream."""
        if isinstance(residual, AfterNorm):
            return block(x, None)[0], residual.stream
        return block(x, blocks.InputNorm(residual, norm.weight, self._eps))

    def _mlp(self, x: Tensor, norm: blocks.InputNorm | None) -> tuple[Tensor, Tensor]:
        weights = blocks.MlpWeights(weight_of(self.mlp.gate_up_proj), weight_of(self.mlp.down_proj))
        return blocks.mlp_block(x, weights, norm, static_weights=True)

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
    """Lets each layer of a text model take the norm that follows it on its rank."""

    def norm_after(index: int) -> CorexRmsNorm | None:
        # Some drafters read what leaves a layer, and say which only after the model is built.
        if index + 1 in model.aux_hidden_state_layers:
            return None
        if index + 1 < model.end_layer:
            return model.layers[index + 1].input_layernorm
        return model.norm if isinstance(model.norm, CorexRmsNorm) else None

    for index in range(model.start_layer, model.end_layer):
        model.layers[index].next_norm = partial(norm_after, index)
