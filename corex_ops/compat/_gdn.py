"""Gated DeltaNet, on states (B, Hv, Dk, Dv)."""

import torch
from torch import Tensor

from corex_ops.compat._adapter import Shapes, adapter, flat, require_like
from corex_ops.ops import gdn, norm
from corex_ops.planner import why_gdn_is_unchunked

# Bounds the fp32 copies of q, k and the output.
_TOKENS_AT_ONCE = 4096


@adapter("corex_gdn_causal_conv", x="hidden")
def causal_conv_update(state: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """silu of the rounded convolution of hidden (B, C, 1) with weight (C, W).

    state (B, C, W - 1), oldest first, shifts by one in place.
    """
    shapes = Shapes()
    shapes.check("hidden", hidden, "B C 1")
    shapes["W-1"] = shapes.check("weight", weight, "C W").shape[1] - 1
    return gdn.gdn_conv(hidden[:, :, 0], weight, shapes.check("state", state, "B C W-1"))[..., None]


@adapter("corex_gdn_beta_decay", b="beta_input", a="decay_input")
def beta_decay(beta_input: Tensor, decay_input: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """fp32 (2, B, Hv): beta, rounded to beta_input's dtype, and the decay factor exp(g)."""
    return gdn.gdn_gates(beta_input, decay_input, a_log, dt_bias, round_beta=True)


@adapter("corex_gdn_qk_map", heads="value_heads")
def qk_map(query: Tensor, key: Tensor, value_heads: int) -> Tensor:
    """fp32 (2, B, Hv, Dk): query · Dk^-1/2 and key, both (B, Hk, Dk), not normalised."""
    return gdn.gdn_qk_map(query, key, value_heads)


@adapter("corex_gdn_packed_decode", qkv="mixed_qkv", b="beta_input", a="decay_input")
def packed_decode(
    state: Tensor,
    mixed_qkv: Tensor,
    beta_input: Tensor,
    decay_input: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
) -> Tensor:
    """fp32 (B, Hv, Dv) for mixed_qkv (B, C). The state advances in place."""
    shapes = Shapes()
    shapes.check("mixed_qkv", mixed_qkv, "B C")
    shapes.check("state", state, "B Hv Dk Dv")
    return gdn.gdn_delta_rule(mixed_qkv, beta_input, decay_input, a_log, dt_bias, state.mT)


@adapter("corex_gdn_gated_norm", x="input")
def apply_inverse(input: Tensor, gate: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """weight · input · inverse · silu(gate), in gate's dtype. input, gate: (R, D). R inverses."""
    rows = Shapes().check("input", input, "R D").shape[0]
    gate = Shapes().check("gate", gate)
    return norm.apply_inverse_rms(input, flat("inverse", inverse, rows), weight, gate=gate)


@adapter("corex_gdn_chunk_recurrent")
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
    """The outputs (B, T, Hv, Dv) in query's dtype, and always a new final state in fp32.

    query and key are (B, T, Hk or Hv, Dk), value is (B, T, Hv, Dv), and the log decay g and beta
    are (B, T, Hv). `chunk_size` changes nothing. Tensor cores round factors to value's format.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; expected at least 1")
    return _delta_rule([query, key, value, g, beta], initial_state, use_qk_l2norm_in_kernel, True)


@adapter("corex_gdn_chunk_recurrent")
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
    return _delta_rule([query, key, value, g, beta], initial_state, use_qk_l2norm_in_kernel, False)


def _delta_rule(
    inputs: list[Tensor], initial_state: Tensor | None, normalize: bool, in_chunks: bool
) -> tuple[Tensor, Tensor]:
    shapes, (query, key, value, _, _) = Shapes(), inputs
    wanted = {"query": "Hk Dk", "key": "Hk Dk", "value": "Hv Dv", "g": "Hv", "beta": "Hv"}
    for (name, last), tensor in zip(wanted.items(), inputs, strict=True):
        require_like(name, shapes.check(name, tensor, f"B T {last}"), query, any_float=True)
    (count, tokens, key_heads, key_size), (heads, value_size) = key.shape, value.shape[2:]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"value has {heads} heads; expected a multiple of Hk={key_heads}")
    state = value.new_zeros((count, heads, value_size, key_size), dtype=torch.float32)
    if initial_state is not None:
        shapes.check("initial_state", initial_state, "B Hv Dk Dv")
        state.copy_(require_like("initial_state", initial_state, query, any_float=True).mT)
    in_chunks &= not why_gdn_is_unchunked(value.device, value.dtype, key_size, value_size)

    out = query.new_empty(value.shape)
    edges = torch.arange(count + 1, device=out.device)
    step = max(1, _TOKENS_AT_ONCE // max(1, count))
    for first in range(0, tokens, step):
        part, length = slice(first, first + step), min(step, tokens - first)
        q, k, v, log_decay, b = (x[:, part].flatten(0, 1) for x in inputs)
        both = gdn.gdn_qk_map(q, k, key_heads, normalize)
        q, k = both.to(value.dtype) if in_chunks else both
        decay, starts = log_decay.float().exp(), edges * length
        core = gdn.gdn_recurrence(q, k, v, b, decay, state, starts=starts, in_chunks=in_chunks)
        out[:, part] = core.unflatten(0, (count, length))
    return out, state.mT.contiguous()
