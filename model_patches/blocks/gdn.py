"""The Gated DeltaNet mixer."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

import corex_ops
from corex_ops import reference
from corex_ops.reference.gdn import split_heads
from model_patches.blocks import torch_loops
from model_patches.blocks.projection import InputNorm, ops_for, project, site_of
from model_patches.paths import GDN_IN_PARTS, GDN_PREFILL, STEPS, TORCH, Path, Site, choose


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
    checkpoint_offsets: Tensor | None = None
    checkpoint_slots: Tensor | None = None

    @property
    def is_decode(self) -> bool:
        return self.starts is None and self.has_state is None


class GdnInputs(NamedTuple):
    qkv: Tensor  # (T, C)
    gate: Tensor  # (T, Hv, Dv)
    b: Tensor  # (T, Hv)
    a: Tensor


# Stands in for the state: takes qkv, b and a, and gives (T, Hv, Dv), before the norm.
Advance = Callable[[Tensor, Tensor, Tensor], Tensor]


def project_inputs(
    x: Tensor, w: GdnWeights, norm: InputNorm | None, *, static_weights: bool
) -> tuple[GdnInputs, Tensor]:
    """The mixer's inputs for x (T, H), and the residual stream."""
    heads, channels = w.a_log.shape[0], w.conv.shape[0]
    (qkvz, ba), residual = project(x, [w.in_qkvz, w.in_ba], norm, static_weights=static_weights)
    gate = qkvz[:, channels:].unflatten(1, (heads, w.norm.shape[0]))
    return GdnInputs(qkvz[:, :channels], gate, ba[:, :heads], ba[:, heads:]), residual


def gated_norm(core: Tensor, gate: Tensor, w: GdnWeights) -> Tensor:
    return ops_for("GDN norm", site_of(gate)).gated_rms_norm(core, gate, w.norm, w.eps)


def _site(inputs: GdnInputs, state: GdnState) -> Site:
    *_, value_size, key_size = state.recurrent.shape
    wanted = state.checkpoint_slots is not None
    sizes = {"key_size": key_size, "value_size": value_size, "taps": state.conv.shape[-1] + 1}
    return site_of(inputs.qkv, has_checkpoints=wanted, **sizes)


def _in_steps(path: Path, inputs: GdnInputs, w: GdnWeights, state: GdnState) -> Tensor:
    """The convolution, the delta rule by `path`, and the norm."""
    qkv, gate, b, a = inputs
    batch = state.slots, state.starts, state.has_state, state.null_slot
    ops = torch_loops if choose("GDN convolution", site_of(qkv)) == TORCH else corex_ops
    qkv = ops.gdn_conv(qkv, w.conv, state.conv, *batch)
    if path == GDN_IN_PARTS:
        query, key, value = split_heads(qkv, state.recurrent)
        query, key = corex_ops.gdn_qk_map(query, key, key.shape[1], normalize=True).unbind()
        beta, decay = corex_ops.gdn_gates(b, a, w.a_log, w.dt_bias).unbind()
        core = corex_ops.gdn_recurrence(query, key, value, beta, decay, state.recurrent, *batch)
    else:
        ops = torch_loops if path == TORCH else corex_ops
        core = ops.gdn_delta_rule(qkv, b, a, w.a_log, w.dt_bias, state.recurrent, *batch)
    return gated_norm(core, gate, w)


def decode(
    inputs: GdnInputs, w: GdnWeights, state: GdnState, static_weights: bool = False
) -> Tensor:
    """All between the projections, for one token a sequence."""
    site = _site(inputs, state)
    if choose("GDN block", site) == STEPS:
        return _in_steps(choose("GDN decode", site), inputs, w, state)
    qkv, gate, b, a = inputs
    parameters = w.conv, w.a_log, w.dt_bias, w.norm, w.eps
    pools = state.conv, state.recurrent, state.slots, state.null_slot
    return corex_ops.gdn_decode(qkv, gate, b, a, *parameters, *pools, static_weights)


def prefill_into(out: Tensor, inputs: GdnInputs, w: GdnWeights, state: GdnState) -> None:
    """The same for sequences of any length."""
    path = choose("GDN prefill", _site(inputs, state))
    if path != GDN_PREFILL and state.checkpoint_slots is None:
        out.copy_(_in_steps(path, inputs, w, state))
    else:
        ops: ModuleType = corex_ops if path == GDN_PREFILL else reference
        ops.gdn_prefill(out, *inputs, w.conv, w.a_log, w.dt_bias, w.norm, w.eps, *state)


def gdn_block(
    x: Tensor,
    weights: GdnWeights,
    state: GdnState | Advance,
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mixer's output for x (T, H), and the residual stream."""
    inputs, residual = project_inputs(x, weights, norm, static_weights=static_weights)
    if not isinstance(state, GdnState):
        mixed = gated_norm(state(inputs.qkv, inputs.b, inputs.a), inputs.gate, weights)
    elif state.is_decode:
        mixed = decode(inputs, weights, state, static_weights)
    else:
        mixed = inputs.gate.new_empty(inputs.gate.shape)
        prefill_into(mixed, inputs, weights, state)
    (out,), _ = project(mixed.flatten(1), [weights.out], static_weights=static_weights)
    return out, residual
