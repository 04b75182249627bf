"""Gated DeltaNet. States are changed in place.

`slots` (B,) says where each sequence keeps its state; without it, sequence b has slot b. A
negative slot or `null_slot` marks padding: its outputs are zero and no state changes. `starts`
(B + 1,) holds the sequences' token offsets; without it each has one token. Where `has_state` (B,)
is false, a sequence starts from zeros whatever its slot holds.
"""

import torch
from torch import Tensor

from corex_ops._library import fake, kernels


def gdn_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    """silu of the causal convolution of x (T, C). weight: (C, W). state: (slots, C, W - 1)."""
    return kernels.gdn_conv(x, weight, state, slots, starts, has_state, null_slot)


def gdn_delta_rule(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
) -> Tensor:
    """The gated delta rule, as fp32 (T, Hv, Dv).

    qkv: (T, C), as [all q | all k | all v]. b, a: (T, Hv). state: (slots, Hv, Dv, Dk).
    """
    return kernels.gdn_delta_rule(
        qkv, b, a, a_log, dt_bias, state, slots, starts, has_state, null_slot
    )


def gdn_decode(
    qkv: Tensor,
    gate: Tensor,
    b: Tensor,
    a: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    null_slot: int = -1,
    static_weights: bool = False,
) -> Tensor:
    """`gdn_conv`, `gdn_delta_rule` and `gated_rms_norm` for one token a sequence."""
    weights = conv_weight, a_log, dt_bias, norm_weight, eps
    return kernels.gdn_decode(
        qkv, gate, b, a, *weights, conv_state, state, slots, null_slot, static_weights
    )


def gdn_verify(
    qkv: Tensor,
    gate: Tensor,
    b: Tensor,
    a: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor,
    starts: Tensor,
    accepted: Tensor,
    null_slot: int = -1,
    static_weights: bool = False,
) -> Tensor:
    """`gdn_decode` for a token and its drafts, in a way that the next call can roll back.

    A sequence has up to S tokens, and `slots` is (B, S): the state after token t goes to
    `slots[b, t]`. The convolution's, (slots, C, W + S - 2), is in `slots[b, 0]` and holds the
    drafts' inputs too. Both start from the last call's first `accepted` (B,) tokens. After any
    other op that count is 1, and 0 means 1.
    """
    weights = conv_weight, a_log, dt_bias, norm_weight, eps
    batch = slots, starts, accepted, null_slot
    return kernels.gdn_verify(qkv, gate, b, a, *weights, conv_state, state, *batch, static_weights)


def gdn_replay(
    qkv: Tensor,
    gate: Tensor,
    b: Tensor,
    a: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    conv_state: Tensor,
    state: Tensor,
    writes: Tensor,
    keys: Tensor,
    decays: Tensor,
    counts: Tensor,
    slots: Tensor,
    starts: Tensor | None = None,
    accepted: Tensor | None = None,
    null_slot: int = -1,
    static_weights: bool = False,
) -> Tensor:
    """`gdn_decode`, or with `starts` and `accepted` `gdn_verify`, that rarely writes the state.

    Each token adds an entry to a ring: `writes` (slots, Hv, L, Dv) and `decays` (slots, Hv, L) in
    fp32, and `keys` (slots, Hv, L, Dk) in qkv's dtype. The true state is the stored one, which is
    fp32, after `S = decay * S + outer(write, key)` for each entry. A step that would not fit first
    does that in place. `counts` (slots, Hv, S), int32, has the ring's length after each of the last
    step's tokens, so `slots` is (B,) even with drafts. With counts of zero the state is plain.
    """
    weights = conv_weight, a_log, dt_bias, norm_weight, eps
    pools = conv_state, state, writes, keys, decays, counts
    batch = slots, starts, accepted, null_slot
    return kernels.gdn_replay(qkv, gate, b, a, *weights, *pools, *batch, static_weights)


def gdn_settle(
    state: Tensor,
    writes: Tensor,
    keys: Tensor,
    decays: Tensor,
    counts: Tensor,
    slots: Tensor,
    has_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_slots: Tensor | None = None,
) -> None:
    """Makes `gdn_replay`'s states plain, as of the last step's first token, for any other op.

    The rings of `checkpoint_slots` (B,), whose states are about to be overwritten, are emptied too.
    """
    ring = writes, keys, decays, counts
    kernels.gdn_settle(state, *ring, slots, has_state, null_slot, checkpoint_slots)


def gdn_prefill(
    out: Tensor,
    qkv: Tensor,
    gate: Tensor,
    b: Tensor,
    a: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    conv_state: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    invariant: bool = False,
    writes: Tensor | None = None,
    keys: Tensor | None = None,
    decays: Tensor | None = None,
    counts: Tensor | None = None,
) -> None:
    """`gdn_decode` for sequences of any length, into `out`, which is shaped and typed like `gate`.

    Both states after a sequence's first `checkpoint_offsets` (B,) tokens, a multiple of 64 below
    its length, also go to `checkpoint_slots` (B,). Offset 0 or a padding slot asks for none.

    On tensor cores the delta rule goes in chunks, and rounds its factors to the inputs' format.
    If `invariant` it goes token by token, and gives the same bits however a sequence is cut.

    Given the four parts of a ring, it first does what `gdn_settle` does, for the sequences that
    have tokens. That can spare a launch.
    """
    weights = conv_weight, a_log, dt_bias, norm_weight, eps
    batch = slots, starts, has_state, null_slot, checkpoint_offsets, checkpoint_slots
    pools, ring = (conv_state, state), (writes, keys, decays, counts)
    kernels.gdn_prefill(out, qkv, gate, b, a, *weights, *pools, *batch, invariant, *ring)


def gdn_gates(
    b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, round_beta: bool = False
) -> Tensor:
    """Beta and the factor by which the state decays, as fp32 (2, T, Hv).

    With `round_beta`, beta is first rounded to b's dtype.
    """
    return kernels.gdn_gates(b, a, a_log, dt_bias, round_beta)


def gdn_qk_map(query: Tensor, key: Tensor, heads: int, normalize: bool = False) -> Tensor:
    """query · Dk^-1/2 and key, both (T, Hk, Dk), as fp32 (2, T, heads, Dk) with heads repeated.

    With `normalize`, each head is first scaled to length one.
    """
    return kernels.gdn_qk_map(query, key, heads, normalize)


def gdn_recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    decay: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    starts: Tensor | None = None,
    has_state: Tensor | None = None,
    null_slot: int = -1,
    in_chunks: bool = False,
) -> Tensor:
    """What is left of `gdn_delta_rule` after `gdn_gates` and `gdn_qk_map`. value: (T, Hv, Dv).

    `in_chunks` allows `gdn_prefill`'s tensor-core passes, which round factors to value's format.
    """
    return kernels.gdn_recurrence(
        query, key, value, beta, decay, state, slots, starts, has_state, null_slot, in_chunks
    )


@fake("gdn_gates")
def _(b: Tensor, *_: object) -> Tensor:
    return b.new_empty((2, *b.shape), dtype=torch.float32)


@fake("gdn_qk_map")
def _(query: Tensor, key: Tensor, heads: int, *_: object) -> Tensor:
    return query.new_empty((2, query.shape[0], heads, query.shape[2]), dtype=torch.float32)


@fake("gdn_recurrence")
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return value.new_empty(value.shape, dtype=torch.float32)


@fake("gdn_conv")
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@fake("gdn_delta_rule")
def _(
    qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor, *_: object
) -> Tensor:
    return qkv.new_empty((qkv.shape[0], state.shape[1], state.shape[2]), dtype=torch.float32)


@fake("gdn_prefill")
@fake("gdn_settle")
def _(*_: object) -> None:
    return None


@fake("gdn_decode")
@fake("gdn_replay")
@fake("gdn_verify")
def _(qkv: Tensor, gate: Tensor, *_: object) -> Tensor:
    return gate.new_empty(gate.shape)
