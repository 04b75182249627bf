"""One decoder layer for CUDA and CPU: stock's parameters and caches, with our forward pass."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.models.qwen3_5 import Qwen3_5Model
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from model_patches import blocks, paths
from model_patches.blocks.gdn import advance
from model_patches.blocks.projection import normalize, site_of
from model_patches.qwen3_5.rules import engine_prefills_gdn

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
        config, device = vllm_config.model_config.hf_text_config, vllm_config.device_config.device
        self._eps = config.rms_norm_eps
        self._top_k = config.num_experts_per_tok
        self._renormalize = getattr(config, "norm_topk_prob", True)
        self._is_sharded = vllm_config.parallel_config.tensor_parallel_size > 1
        self._engine_prefills = engine_prefills_gdn(device, vllm_config.model_config.dtype)
        self.upcoming_weight: Callable[[], Tensor | None] = lambda: None
        if layer_type == "linear_attention" and not self._engine_prefills:
            # Our prefill writes no states from inside a prompt, so the scheduler must cut it.
            self.linear_attn._checkpoint_alignment = None
            self.linear_attn.requires_grid_checkpoint_alignment = False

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

    def _gdn_weights(self) -> blocks.GdnWeights:
        layer = self.linear_attn
        return blocks.GdnWeights(
            layer.in_proj_qkvz.weight,
            layer.in_proj_ba.weight,
            layer.conv1d.weight.squeeze(1),
            layer.A_log,
            layer.dt_bias,
            layer.norm.weight,
            layer.norm.eps,
            layer.out_proj.weight,
        )

    def _gdn_metadata(self) -> Any:
        """None while vLLM measures memory, before there is a cache."""
        by_layer = get_forward_context().attn_metadata
        return by_layer.get(self.linear_attn.prefix) if isinstance(by_layer, dict) else None

    def _gdn_state(self, metadata: Any) -> blocks.GdnState:
        conv, recurrent = self.linear_attn.kv_cache
        conv = conv if is_conv_state_dim_first() else conv.transpose(1, 2)
        slots = metadata.non_spec_state_indices_tensor
        if metadata.num_prefills == 0:
            slots = slots[: metadata.num_actual_tokens]
            return blocks.GdnState(conv, recurrent, slots, null_slot=NULL_BLOCK_ID)
        starts, has_state = metadata.non_spec_query_start_loc, metadata.has_initial_state
        return blocks.GdnState(conv, recurrent, slots, starts, has_state, NULL_BLOCK_ID)

    def _gdn(self, x: Tensor, norm: blocks.InputNorm) -> tuple[Tensor, Tensor]:
        metadata = self._gdn_metadata()
        # A piecewise graph is replayed for batches of any kind, so it must not look at this one.
        is_plain_decode = (
            get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE
            and metadata is not None
            and metadata.num_prefills == 0
            and metadata.num_actual_tokens == len(x) <= len(metadata.non_spec_state_indices_tensor)
        )
        state = self._gdn_state(metadata) if is_plain_decode else self._advance_any_batch
        return blocks.gdn_block(x, self._gdn_weights(), state, norm, static_weights=True)

    def _advance_any_batch(self, qkv: Tensor, b: Tensor, a: Tensor) -> Tensor:
        dtype = qkv.dtype if self._engine_prefills else torch.float32
        core = qkv.new_empty((*b.shape, self.linear_attn.head_v_dim), dtype=dtype)
        self._advance_into(core, qkv, b, a)
        return core

    @eager_break_during_capture
    def _advance_into(self, core: Tensor, qkv: Tensor, b: Tensor, a: Tensor) -> None:
        metadata = self._gdn_metadata()
        if self._engine_prefills and (metadata is None or metadata.num_prefills > 0):
            paths.choose("GDN prefill", site_of(qkv, engine_has_kernel=True))
            # Stock's convolution and recurrence. It also warms up, and writes cache checkpoints.
            self.linear_attn._forward_core(qkv, b, a, core)
        elif metadata is None:
            core.zero_()
        else:
            state = self._gdn_state(metadata)
            count = len(state.slots) if state.slots is not None and state.is_decode else len(qkv)
            core[:count] = advance(qkv[:count], b[:count], a[:count], self._gdn_weights(), state)
