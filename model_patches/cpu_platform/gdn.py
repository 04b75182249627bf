"""The core of vLLM's stock GDN layer, for the models that corex-ops does not override.

vLLM's own needs C++ kernels and bf16. This one takes any dtype and computes in fp32.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

_CHUNK = 64


def use_torch_gdn() -> None:
    # The first GDN layer to be built registers the function of this name as its torch op.
    gdn_attention.cpu_gdn_attention_core = _core


def _core(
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
    if is_conv_state_dim_first():
        histories = histories.transpose(1, 2)
    slots = batch.non_spec_state_indices_tensor.tolist()
    for row, (start, end) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        if start == end:
            continue
        history, state = histories[slots[row]], states[slots[row]]
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            history.zero_()
            state.zero_()
        convolved = _convolve(layer, mixed_qkv[start:end], history)
        core_attn_out[start:end] = _recur(layer, convolved, b[start:end], a[start:end], state)


def _convolve(layer: Any, x: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    """x: (T, C). history: (W - 1, C), oldest first, advanced in place."""
    window = torch.cat([history.float(), x.float()])
    history.copy_(window[len(x) :])
    taps = layer.conv1d.weight.float()
    return F.silu(F.conv1d(window.T, taps, groups=len(taps)).T)


def _recur(
    layer: Any, qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, stored: torch.Tensor
) -> torch.Tensor:
    """The gated delta rule. qkv: (T, C). b, a: (T, Hv). stored: (Hv, Dv, Dk), advanced in place."""
    heads, _, key_dim = stored.shape
    query, key, value = (part[0] for part in layer.rearrange_mixed_qkv(qkv))

    def unit_length_per_value_head(x: torch.Tensor) -> torch.Tensor:
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(heads // x.shape[1], dim=1)

    query = unit_length_per_value_head(query) * key_dim**-0.5
    key = unit_length_per_value_head(key)
    beta = b.float().sigmoid()
    log_decay = -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias.float())

    state = stored.float()
    inputs = (query, key, value, beta[..., None], log_decay[..., None])
    chunks = zip(*(x.transpose(0, 1).split(_CHUNK, dim=1) for x in inputs), strict=True)
    output = torch.cat([_advance(state, *chunk) for chunk in chunks], dim=1)
    stored.copy_(state)
    return output.transpose(0, 1)


def _advance(
    state: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    beta: torch.Tensor,
    log_decay: torch.Tensor,
) -> torch.Tensor:
    """Take `state` through one chunk. The other arguments and the result are (Hv, tokens, size).

    A token writes beta times the part of its value that the state does not yet predict. That
    depends on the chunk's earlier writes, so all of them solve one triangular system.
    """
    elapsed = log_decay.cumsum(dim=1)
    from_start = elapsed.exp()
    between = (elapsed - elapsed.mT).exp().tril()
    writes = torch.linalg.solve_triangular(
        beta * between * (key @ key.mT),
        beta * (value - from_start * (key @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    output = from_start * (query @ state.mT) + (between * (query @ key.mT)) @ writes
    state.mul_(from_start[:, -1:]).add_((writes.mT * between[:, -1:]) @ key)
    return output
