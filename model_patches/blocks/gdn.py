"""The Gated DeltaNet mixer."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

import corex_ops
from corex_ops.reference.gdn import split_heads
from model_patches.blocks import torch_loops
from model_patches.blocks.projection import InputNorm, ops_for, project, site_of
from model_patches.paths import GDN_IN_PARTS, STEPS, TORCH, choose


class GdnWeights(NamedTuple):
    in_qkvz: Tensor  # (C + Hv·Dv, H): all q, all k, all v, then the norm's gate
    in_ba: Tensor  # (2·Hv, H)
    conv: Tensor  # (C, W)
    a_log: Tensor  # (Hv,)
    dt_bias: Tensor  # (Hv,)
    norm: Tensor  # (Dv,)
    eps: float
    out: Tensor  # (H, Hv·Dv)


class GdnState(NamedTuple):
    """The state pools, changed in place, and the batch's place in them as `corex_ops` takes it."""

    conv: Tensor  # (slots, C, W - 1)
    recurrent: Tensor  # (slots, Hv, Dv, Dk)
    slots: Tensor | None = None
    starts: Tensor | None = None
    has_state: Tensor | None = None
    null_slot: int = -1

    @property
    def is_decode(self) -> bool:
        return self.starts is None and self.has_state is None


# Stands in for the state: takes qkv (T, C), b and a (T, Hv), and does `advance`'s job.
Advance = Callable[[Tensor, Tensor, Tensor], Tensor]


def advance(qkv: Tensor, b: Tensor, a: Tensor, weights: GdnWeights, state: GdnState) -> Tensor:
    """The convolution and the delta rule: (T, Hv, Dv), before the norm."""
    site, sequences = site_of(qkv, key_size=state.recurrent.shape[-1]), state[2:]
    ops = torch_loops if choose("GDN convolution", site) == TORCH else corex_ops
    qkv = ops.gdn_conv(qkv, weights.conv, state.conv, *sequences)
    path = choose("GDN decode" if state.is_decode else "GDN prefill", site)
    if path == GDN_IN_PARTS:
        query, key, value = split_heads(qkv, state.recurrent)
        query, key = corex_ops.gdn_qk_map(query, key, key.shape[1], normalize=True).unbind()
        beta, decay = corex_ops.gdn_gates(b, a, weights.a_log, weights.dt_bias).unbind()
        return corex_ops.gdn_recurrence(query, key, value, beta, decay, state.recurrent, *sequences)
    return (torch_loops if path == TORCH else corex_ops).gdn_delta_rule(
        qkv, b, a, weights.a_log, weights.dt_bias, state.recurrent, *sequences
    )


def gdn_block(
    x: Tensor,
    weights: GdnWeights,
    state: GdnState | Advance,
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mixer's output for x (T, H), and the residual stream."""
    w, heads, channels = weights, weights.a_log.shape[0], weights.conv.shape[0]
    (qkvz, ba), residual = project(x, [w.in_qkvz, w.in_ba], norm, static_weights=static_weights)
    qkv, gate = qkvz[:, :channels], qkvz[:, channels:].unflatten(1, (heads, w.norm.shape[0]))
    b, a = ba[:, :heads], ba[:, heads:]

    if (
        isinstance(state, GdnState)
        and state.is_decode
        and choose("GDN block", site_of(qkv, key_size=state.recurrent.shape[-1])) != STEPS
    ):
        parameters = w.conv, w.a_log, w.dt_bias, w.norm, w.eps
        pools = state.conv, state.recurrent, state.slots, state.null_slot
        mixed = corex_ops.gdn_decode(qkv, gate, b, a, *parameters, *pools, static_weights)
    else:
        core = advance(qkv, b, a, w, state) if isinstance(state, GdnState) else state(qkv, b, a)
        mixed = ops_for("GDN norm", site_of(qkv)).gated_rms_norm(core, gate, w.norm, w.eps)
    (out,), _ = project(mixed.flatten(1), [w.out], static_weights=static_weights)
    return out, residual
