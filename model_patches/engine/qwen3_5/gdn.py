"""The GDN half of a decoder layer: stock's parameters and caches, through our blocks."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import corex_ops
from model_patches import blocks, paths
from model_patches.blocks import gdn
from model_patches.blocks.projection import project
from model_patches.dispatch import table
from model_patches.dispatch.steps import explain
from model_patches.engine.qwen3_5.adapters import weight_of
from model_patches.engine.qwen3_5.gdn_backend import use_our_backend
from model_patches.engine.qwen3_5.gdn_rings import add_rings, state_and_ring
from model_patches.engine.rules import why_states_stay_plain
from model_patches.sites import gdn_site

_Batch = tuple[blocks.GdnState, blocks.GdnRing | None]


class GdnMixer:
    """Whose kernels prefill, and whether states have rings, is settled at load with the caches."""

    def __init__(self, layer: Any, config: VllmConfig) -> None:
        self._layer = layer
        model = config.model_config
        sizes = model.hf_text_config.hidden_size, layer.head_k_dim, layer.head_v_dim
        site = gdn_site(config.device_config.device, model.dtype, *sizes, layer.conv_kernel_size)
        path, _ = explain("GDN prefill", site)
        self._engine_prefills = path == table.ENGINE
        self._has_workspace = path.op == table.GDN_PREFILL.op
        self._most_sequences = config.scheduler_config.max_num_seqs
        self._has_rings = not why_states_stay_plain(config)
        if self._engine_prefills:
            return
        promises = self._has_workspace and config.cache_config.enable_prefix_caching
        use_our_backend(layer, writes_checkpoints=promises)
        if self._has_rings:
            add_rings(layer, config)

    def __call__(self, x: Tensor, norm: blocks.InputNorm | None) -> tuple[Tensor, Tensor]:
        weights, metadata = self._weights(), self._metadata()
        # A piecewise graph is replayed for batches of any kind, so it must not look at this one.
        is_piecewise = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        if not is_piecewise and metadata is not None and metadata.num_prefills == 0:
            verifies, slots = metadata.num_spec_decodes > 0, metadata.non_spec_state_indices_tensor
            if verifies or metadata.num_actual_tokens == len(x) <= len(slots):
                state, ring = self._drafts(metadata) if verifies else self._decodes(metadata)
                return blocks.gdn_block(x, weights, state, norm, static_weights=True, ring=ring)
        inputs, residual = gdn.project_inputs(x, weights, norm, static_weights=True)
        mixed = x.new_empty(inputs.gate.shape)
        self._mix_any_batch(mixed, *inputs, weights)
        (out,), _ = project(mixed.flatten(1), [weights.out], static_weights=True)
        return out, residual

    def _weights(self) -> blocks.GdnWeights:
        layer = self._layer
        return blocks.GdnWeights(
            weight_of(layer.in_proj_qkvz),
            weight_of(layer.in_proj_ba),
            layer.conv1d.weight.squeeze(1),
            layer.A_log,
            layer.dt_bias,
            layer.norm.weight,
            layer.norm.eps,
            weight_of(layer.out_proj),
        )

    def _metadata(self) -> Any:
        """None while vLLM measures memory, before there is a cache."""
        by_layer = get_forward_context().attn_metadata
        return by_layer.get(self._layer.prefix) if isinstance(by_layer, dict) else None

    def _batch(self, drafts: int, *batch: Any) -> _Batch:
        conv = self._layer.kv_cache[0]
        conv = conv if is_conv_state_dim_first() else conv.transpose(1, 2)
        inputs = self._layer.conv_kernel_size - 1 + drafts
        conv = conv if conv.shape[2] == inputs else conv[:, :, :inputs]
        recurrent, ring = state_and_ring(self._layer)
        return blocks.GdnState(conv, recurrent, *batch), ring

    def _drafts(self, metadata: Any) -> _Batch:
        """Of the sequences that verify drafts. With speculation that is every decoding one."""
        slots, starts = metadata.spec_state_indices_tensor, metadata.spec_query_start_loc
        batch = slots[:, 0] if self._has_rings else slots, starts, None, NULL_BLOCK_ID
        return self._batch(self._layer.num_spec, *batch, None, None, metadata.num_accepted_tokens)

    def _decodes(self, metadata: Any, count: int | None = None) -> _Batch:
        slots = metadata.non_spec_state_indices_tensor[: count or metadata.num_actual_tokens]
        return self._batch(0, slots, None, None, NULL_BLOCK_ID)

    def _prompts(self, metadata: Any, first: int = 0) -> _Batch:
        """Of the sequences with no drafts. `first` is zero, or the number of decodes among them."""
        starts = metadata.prefill_query_start_loc if first else metadata.non_spec_query_start_loc
        slots = metadata.non_spec_state_indices_tensor[first : first + starts.shape[0] - 1]
        wanted, each = metadata.checkpoint, [metadata.has_initial_state]
        each += (wanted.checkpoint_offsets, wanted.state_indices) if wanted else ()
        has_state, *checkpoints = [values[first:] for values in each] if first else each
        return self._batch(0, slots, starts, has_state, NULL_BLOCK_ID, *checkpoints)

    def _mix_padding(self, out: Tensor, inputs: gdn.GdnInputs, w: blocks.GdnWeights) -> None:
        """Gives zeros, and shows vLLM's measure of memory the largest batch's workspace."""
        if not self._has_workspace:
            out.zero_()
            return
        (channels, taps), layer = w.conv.shape, self._layer
        conv = out.new_empty((1, channels, taps - 1))
        recurrent = out.new_empty((1, *out.shape[1:], layer.head_k_dim))
        starts = out.new_zeros(min(self._most_sequences, len(out)) + 1, dtype=torch.int32)
        parameters = w.conv, w.a_log, w.dt_bias, w.norm, w.eps
        qkv, gate, b, a = inputs
        batch = conv, recurrent, starts[1:] - 1, starts
        corex_ops.gdn_prefill(out, qkv, gate, b, a, *parameters, *batch)

    def _mix_drafts_and_prompts(
        self, out: Tensor, inputs: gdn.GdnInputs, w: blocks.GdnWeights, metadata: Any
    ) -> None:
        """vLLM describes the two kinds as batches of their own, and lists each one's tokens."""
        drafts, count = self._drafts(metadata), metadata.num_spec_decode_tokens
        if metadata.spec_sequence_masks_cpu[: metadata.num_spec_decodes].all():
            out[:count] = gdn.decode(inputs.of(slice(count)), w, *drafts)
            prompts = inputs.of(slice(count, None))
            gdn.prefill_into(out[count:], prompts, w, *self._prompts(metadata))
            return
        prompts = inputs.of(metadata.non_spec_token_indx)
        prefilled = out.new_empty(prompts.gate.shape)
        gdn.prefill_into(prefilled, prompts, w, *self._prompts(metadata))
        out.zero_()
        out[metadata.non_spec_token_indx] = prefilled
        out[metadata.spec_token_indx] = gdn.decode(inputs.of(metadata.spec_token_indx), w, *drafts)

    @eager_break_during_capture
    def _mix_any_batch(
        self, out: Tensor, qkv: Tensor, gate: Tensor, b: Tensor, a: Tensor, w: blocks.GdnWeights
    ) -> None:
        """Takes its tensors one by one, since a graph holds only those weakly."""
        metadata, inputs = self._metadata(), gdn.GdnInputs(qkv, gate, b, a)
        if self._engine_prefills and (metadata is None or metadata.num_prefills > 0):
            paths.count("GDN prefill", table.ENGINE.name)
            # Stock's convolution and recurrence. It also warms up, and writes cache checkpoints.
            self._layer._forward_core(qkv, b, a, out)
            out.copy_(gdn.gated_norm(out, gate, w))
        elif metadata is None:
            self._mix_padding(out, inputs, w)
        elif metadata.num_spec_decodes and metadata.num_prefills:
            self._mix_drafts_and_prompts(out, inputs, w, metadata)
        elif metadata.num_spec_decodes:
            out.copy_(gdn.decode(inputs, w, *self._drafts(metadata)))
        elif metadata.num_prefills and metadata.num_decodes and self._has_rings:
            # Beside the prompts, the decodes' states would all be settled and written.
            count = metadata.num_decodes
            out[:count] = gdn.decode(inputs.of(slice(count)), w, *self._decodes(metadata, count))
            prompts = inputs.of(slice(count, None))
            gdn.prefill_into(out[count:], prompts, w, *self._prompts(metadata, count))
        elif metadata.num_prefills > 0:
            gdn.prefill_into(out, inputs, w, *self._prompts(metadata))
        else:
            count = min(metadata.num_actual_tokens, len(metadata.non_spec_state_indices_tensor))
            out[:count] = gdn.decode(inputs.of(slice(count)), w, *self._decodes(metadata))
            out[count:] = 0
