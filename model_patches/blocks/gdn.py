"""The Gated DeltaNet mixer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import corex_ops
from corex_ops import reference
from corex_ops.reference.gdn import split_heads
from model_patches import flags
from model_patches.blocks import torch_loops
from model_patches.blocks.projection import InputNorm, Weight, ops_for, project, site_of
from model_patches.dispatch.steps import InvarianceError
from model_patches.dispatch.table import GDN_IN_PARTS, GDN_PREFILL, STEPS, TORCH, Path, Site
from model_patches.paths import choose


class GdnWeights(NamedTuple):
    in_qkvz: Weight  # (C + Hv·Dv, H): all q, all k, all v, then the norm's gate
    in_ba: Weight  # (2·Hv, H)
    conv: Tensor  # (C, W)
    a_log: Tensor  # (Hv,)
    dt_bias: Tensor  # (Hv,)
    norm: Tensor  # (Dv,)
    eps: float
    out: Weight  # (H, Hv·Dv)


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
    accepted: Tensor | None = (
        None  # with it, the batch and the pools are as `gdn_verify` takes them
    )

    @property
    def is_decode(self) -> bool:
        return self.starts is None and self.has_state is None


class GdnRing(NamedTuple):
    """The pools of updates that the recurrent states have yet to take, as `gdn_replay` has them."""

    writes: Tensor  # (slots, Hv, L, Dv)
    keys: Tensor  # (slots, Hv, L, Dk)
    decays: Tensor  # (slots, Hv, L)
    counts: Tensor  # (slots, Hv, 1 + drafts)


class GdnInputs(NamedTuple):
    qkv: Tensor  # (T, C)
    gate: Tensor  # (T, Hv, Dv)
    b: Tensor  # (T, Hv)
    a: Tensor

    def of(self, tokens: slice | Tensor) -> "GdnInputs":
        return GdnInputs(*(tensor[tokens] for tensor in self))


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


def _site(inputs: GdnInputs, w: GdnWeights, state: GdnState) -> Site:
    *_, value_size, key_size = state.recurrent.shape
    wanted = state.checkpoint_slots is not None
    sizes = {"key_size": key_size, "value_size": value_size, "taps": w.conv.shape[1]}
    return site_of(inputs.qkv, has_checkpoints=wanted, **sizes)


def _arguments(inputs: GdnInputs, w: GdnWeights, *rest: Any) -> tuple[Any, ...]:
    """The fused ops all begin alike."""
    return *inputs, w.conv, w.a_log, w.dt_bias, w.norm, w.eps, *rest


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


def _decode(inputs: GdnInputs, w: GdnWeights, state: GdnState, static_weights: bool) -> Tensor:
    site = _site(inputs, w, state)
    if choose("GDN block", site) == STEPS:
        return _in_steps(choose("GDN decode", site), inputs, w, state)
    if not flags._BATCH_INVARIANT:
        return corex_ops.gdn_decode(
            *_arguments(inputs, w, *state[:3], state.null_slot, static_weights)
        )
    out = inputs.gate.new_empty(inputs.gate.shape)
    corex_ops.gdn_prefill(out, *_arguments(inputs, w, *state[:8], True))
    return out


def _verify(inputs: GdnInputs, w: GdnWeights, state: GdnState, static_weights: bool) -> Tensor:
    if state.slots is None or state.starts is None or state.accepted is None:
        raise ValueError("the state lacks slots, starts or accepted; drafts need all three")
    batch = state.conv, state.recurrent, state.slots, state.starts, state.accepted, state.null_slot
    if choose("GDN drafts", _site(inputs, w, state)) == TORCH:
        return reference.gdn_verify(*_arguments(inputs, w, *batch))
    return corex_ops.gdn_verify(*_arguments(inputs, w, *batch, static_weights))


def _slots_of_rings(state: GdnState) -> Tensor:
    if flags._BATCH_INVARIANT:
        raise InvarianceError("VLLM_BATCH_INVARIANT needs plain GDN states, but they have rings")
    if state.slots is None:
        raise ValueError("the state lacks slots; rings need them")
    return state.slots


def decode(
    inputs: GdnInputs,
    w: GdnWeights,
    state: GdnState,
    ring: GdnRing | None = None,
    static_weights: bool = False,
) -> Tensor:
    """All between the projections, for one token a sequence and any drafts."""
    if ring is None:
        return (_decode if state.accepted is None else _verify)(inputs, w, state, static_weights)
    batch = _slots_of_rings(state), state.starts, state.accepted, state.null_slot
    pools = state.conv, state.recurrent, *ring
    if choose("GDN rings", _site(inputs, w, state)) == TORCH:
        return reference.gdn_replay(*_arguments(inputs, w, *pools, *batch))
    return corex_ops.gdn_replay(*_arguments(inputs, w, *pools, *batch, static_weights))


def prefill_into(
    out: Tensor, inputs: GdnInputs, w: GdnWeights, state: GdnState, ring: GdnRing | None = None
) -> None:
    """The same for sequences of any length. It leaves their rings empty."""
    path = choose("GDN prefill", _site(inputs, w, state))
    is_one_op = path.op == GDN_PREFILL.op
    if ring is not None:
        batch = _slots_of_rings(state), state.has_state, state.null_slot, state.checkpoint_slots
        ops = reference if choose("GDN settling", site_of(inputs.qkv)) == TORCH else corex_ops
        if ops is reference or not is_one_op:
            ops.gdn_settle(state.recurrent, *ring, *batch)
            ring = None
    if is_one_op:
        rest = *state[:8], flags._BATCH_INVARIANT, *(ring or ())
        corex_ops.gdn_prefill(out, *_arguments(inputs, w, *rest))
    elif state.checkpoint_slots is None:
        out.copy_(_in_steps(path, inputs, w, state))
    else:
        reference.gdn_prefill(out, *_arguments(inputs, w, *state[:8]))


def gdn_block(
    x: Tensor,
    weights: GdnWeights,
    state: GdnState | Advance,
    norm: InputNorm | None = None,
    *,
    static_weights: bool = False,
    ring: GdnRing | None = None,
) -> tuple[Tensor, Tensor]:
    """The mixer's output for x (T, H), and the residual stream.

    With `ring` the recurrent states are written rarely, and `state.slots` is (B,) even with drafts.
    """
    inputs, residual = project_inputs(x, weights, norm, static_weights=static_weights)
    if not isinstance(state, GdnState):
        mixed = gated_norm(state(inputs.qkv, inputs.b, inputs.a), inputs.gate, weights)
    elif state.accepted is not None or state.is_decode:
        mixed = decode(inputs, weights, state, ring, static_weights)
    else:
        mixed = inputs.gate.new_empty(inputs.gate.shape)
        prefill_into(mixed, inputs, weights, state, ring)
    (out,), _ = project(mixed.flatten(1), [weights.out], static_weights=static_weights)
    return out, residual
