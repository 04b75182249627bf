"""The gated delta rule over B sequences of T tokens.

query and key are (B, T, Hk or Hv, Dk), value is (B, T, Hv, Dv), and the log decay g and beta are
(B, T, Hv). Both functions give the outputs (B, T, Hv, Dv) in query's dtype and the final fp32 state
(B, Hv, Dk, Dv), whatever `output_final_state` says. They leave `initial_state` untouched.
"""

import torch
from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import gdn
from corex_ops.planner import why_gdn_is_unchunked

__all__ = ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"]

# Bounds the fp32 copies of q, k and the output.
_TOKENS_AT_ONCE = 4096


def torch_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result does not depend on `chunk_size`. Tensor cores round factors to value's format."""
    with Call("torch_chunk_gated_delta_rule") as call:
        if chunk_size < 1:
            raise call.error(f"chunk_size is {chunk_size}; expected at least 1")
        inputs = query, key, value, g, beta, initial_state
        return _run(call, *inputs, use_qk_l2norm_in_kernel, in_chunks=True)


def torch_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same rule token by token, in fp32 throughout."""
    with Call("torch_recurrent_gated_delta_rule") as call:
        inputs = query, key, value, g, beta, initial_state
        return _run(call, *inputs, use_qk_l2norm_in_kernel, in_chunks=False)


def _run(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    normalize: bool,
    in_chunks: bool,
) -> tuple[Tensor, Tensor]:
    call.floats("query", query, "B T Hk Dk")
    call.floats("key", key, "B T Hk Dk")
    call.floats("value", value, "B T Hv Dv")
    call.floats("g", g, "B T Hv")
    call.floats("beta", beta, "B T Hv")
    (count, tokens, key_heads, key_size), (heads, value_size) = key.shape, value.shape[2:]
    if key_heads == 0 or heads % key_heads:
        raise call.error(f"value has {heads} heads; expected a multiple of Hk={key_heads}")
    state = value.new_zeros((count, heads, value_size, key_size), dtype=torch.float32)
    if initial_state is not None:
        call.floats("initial_state", initial_state, "B Hv Dk Dv")
        state.copy_(initial_state.mT)
    in_chunks &= not why_gdn_is_unchunked(value.device, value.dtype, key_size, value_size)

    out = query.new_empty(value.shape)
    edges = torch.arange(count + 1, device=out.device)
    step = max(1, _TOKENS_AT_ONCE // max(1, count))
    for first in range(0, tokens, step):
        part, length = slice(first, first + step), min(step, tokens - first)
        q, k, v, log_decay, b = (x[:, part].flatten(0, 1) for x in (query, key, value, g, beta))
        both = gdn.gdn_qk_map(q, k, key_heads, normalize)
        q, k = both.to(value.dtype) if in_chunks else both
        decay = log_decay.float().exp()
        core = gdn.gdn_recurrence(
            q, k, v, b, decay, state, starts=edges * length, in_chunks=in_chunks
        )
        out[:, part] = core.unflatten(0, (count, length))
    return out, state.mT.contiguous()
