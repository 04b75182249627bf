"""The core of vLLM's stock GDN layer, for the models that corex-ops does not override.

vLLM's own needs C++ kernels and bf16. This one takes any dtype and computes in fp32.
"""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from corex_ops import reference


class TorchGdn(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `core` writes no state from inside a prompt, so the scheduler must cut prompts.
        self._checkpoint_alignment = None


def core(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:  # A profiling pass, before there is a cache.
        return
    # A torch op cannot take a module, so vLLM passes its name, wrapped.
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    histories, states = layer.kv_cache
    if not is_conv_state_dim_first():
        histories = histories.transpose(1, 2)
    starts = batch.non_spec_query_start_loc
    slots = batch.non_spec_state_indices_tensor[: len(starts) - 1]
    sequences = slots, starts, batch.has_initial_state
    qkv = reference.gdn_conv(mixed_qkv.float(), layer.conv1d.weight[:, 0], histories, *sequences)
    out = reference.gdn_delta_rule(qkv, b, a, layer.A_log, layer.dt_bias, states, *sequences)
    core_attn_out[: len(out)] = out
