"""Each op's arguments at a model's shapes, and the bytes that it cannot avoid moving."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corex_ops import planner, reference
from corex_ops.formats import QuantizedWeight, Weight, parts_of
from model_patches.tools.op_bench.inputs import Inputs

_EPS = 1e-6
_CONTEXT, _BLOCK, _MOST_SEQUENCES = 2048, 16, 256
_MOST_VERIFIED = 16
_STATIC = {"static_weights": True}

# The cases that time an op a second time, on other inputs.
OP_OF_CASE = {
    "lm_head": "linear",
    "attention_prefill": "paged_attention",
    "skewed_moe": "fused_moe",
    "one_expert_moe": "fused_moe",
}


# The cases whose weights can be quantized.
QUANTIZED_CASES = (
    "linear",
    "norm_linear",
    "fused_moe",
    "norm_fused_moe",
    "skewed_moe",
    "one_expert_moe",
    "direct_routed",
    "experts_up",
    "experts_down",
    "grouped_linear",
)


def _bytes(value: Any) -> int:
    if isinstance(value, QuantizedWeight):
        return _bytes(parts_of(value))
    if isinstance(value, (list, tuple)):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    # The arguments that are not moved exactly once, each with the multiple of it that is.
    traffic: Sequence[tuple[Any, float]] = ()
    options: Mapping[str, Any] = {}  # as the engine passes them, to our op alone

    def bytes_moved(self, result: Any) -> int:
        corrections = sum(_bytes(value) * (times - 1) for value, times in self.traffic)
        return round(_bytes(self.arguments) + _bytes(result) + corrections)


CASES: dict[str, Callable[[Inputs, int], Case]] = {}


def _case(make: Callable[[Inputs, int], Case]) -> Callable[[Inputs, int], Case]:
    CASES[make.__name__] = make
    return make


def _up_then_down(
    ops: ModuleType,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    return ops.experts_down(ops.experts_up(x, w13, ids, **options), w2, ids, weights, **options)


def function_of(name: str, ops: ModuleType) -> Callable[..., Any]:
    """What the case `name` calls, out of `corex_ops` or its references."""
    if name == "direct_routed":
        return partial(_up_then_down, ops)
    return getattr(ops, OP_OF_CASE.get(name, name))


def applies(name: str, tokens: int) -> bool:
    """A prompt has several tokens. A decode step holds megabytes of state for each."""
    if name == "gdn_prefill":
        return tokens > 1
    if name == "gdn_verify":
        return tokens <= _MOST_VERIFIED
    return tokens <= _MOST_SEQUENCES or name not in (
        "attention_decode",
        "gdn_decode",
        "gdn_delta_rule",
        "gdn_recurrence",
        "gdn_replay",
        "gdn_settle",
    )


def _input_norm(m: Inputs, tokens: int) -> tuple[Any, ...]:
    return m.random(tokens, m.hidden), m.random(tokens, m.hidden), m.random(m.hidden), _EPS


def _options(x: Tensor, weights: Sequence[Weight], top_k: int = 0) -> dict[str, bool]:
    """As a block would call the op."""
    described = [planner.describe(weight) for weight in weights]
    switches = planner.switches(x.device, x.dtype, described, top_k=top_k)
    return _STATIC | {"fp8_inputs": len(x) >= switches.fewest_fp8}


@_case
def linear(m: Inputs, tokens: int) -> Case:
    weight = m.projection("linear_attn.out_proj.weight")
    x = m.random(tokens, weight.shape[1])
    return Case((x, [weight]), options=_options(x, [weight]))


@_case
def norm_linear(m: Inputs, tokens: int) -> Case:
    weights = [
        m.projection("linear_attn.in_proj_qkvz.weight"),
        m.weight("linear_attn.in_proj_ba.weight"),
    ]
    inputs = _input_norm(m, tokens)
    return Case((*inputs, weights), options=_options(inputs[0], weights))


@_case
def lm_head(m: Inputs, tokens: int) -> Case:
    return Case((m.random(tokens, m.hidden), [m.weight("lm_head.weight")]), options=_STATIC)


@_case
def add_rms_norm(m: Inputs, tokens: int) -> Case:
    return Case(_input_norm(m, tokens))


@_case
def rms_norm_into(m: Inputs, tokens: int) -> Case:
    x, residual, weight, eps = _input_norm(m, tokens)
    return Case((torch.empty_like(x), x, residual, weight, eps), [(residual, 2)])


def _share_of_experts(m: Inputs, ids: Tensor) -> float:
    return len(ids.unique()) / m.experts


def _moe_block(
    m: Inputs, inputs: tuple[Any, ...], routed: Tensor, only_experts: int | None = None
) -> Case:
    router, experts = m.weight("mlp.gate.weight"), m.expert_weights()
    top_k = only_experts or m.top_k
    if only_experts:
        router.zero_()  # Ties go to the lowest ids.
    parts = [m.projection(f"mlp.shared_expert.{part}_proj.weight") for part in ("gate_up", "down")]
    shared = [m.weight("mlp.shared_expert_gate.weight"), *parts]
    _, ids = reference.topk_softmax(routed.float() @ router.float().T, top_k, True)
    arguments = (*inputs, router, *experts, shared, top_k, True)
    return Case(
        arguments,
        [(experts, _share_of_experts(m, ids))],
        _options(routed, experts, top_k),
    )


@_case
def fused_moe(m: Inputs, tokens: int) -> Case:
    x = m.random(tokens, m.hidden)
    return _moe_block(m, (x,), x)


@_case
def norm_fused_moe(m: Inputs, tokens: int) -> Case:
    inputs = _input_norm(m, tokens)
    return _moe_block(m, inputs, reference.add_rms_norm(*inputs)[0])


@_case
def skewed_moe(m: Inputs, tokens: int) -> Case:
    x = m.random(tokens, m.hidden)
    return _moe_block(m, (x,), x, only_experts=m.top_k)


@_case
def one_expert_moe(m: Inputs, tokens: int) -> Case:
    x = m.random(tokens, m.hidden)
    return _moe_block(m, (x,), x, only_experts=1)


@_case
def topk_softmax(m: Inputs, tokens: int) -> Case:
    return Case((m.random(tokens, m.experts), m.top_k, True))


@_case
def direct_routed(m: Inputs, tokens: int) -> Case:
    experts, ids = m.expert_weights(), m.routes(tokens)
    arguments = (m.random(tokens, m.hidden), *experts, ids, m.floats(tokens, m.top_k))
    return Case(arguments, [(experts, _share_of_experts(m, ids))], _STATIC)


@_case
def experts_up(m: Inputs, tokens: int) -> Case:
    w13, ids = m.expert_weights()[0], m.routes(tokens)
    return Case((m.random(tokens, m.hidden), w13, ids), [(w13, _share_of_experts(m, ids))], _STATIC)


@_case
def experts_down(m: Inputs, tokens: int) -> Case:
    w2, ids = m.expert_weights()[1], m.routes(tokens)
    arguments = (m.random(tokens, m.top_k, m.width), w2, ids, m.floats(tokens, m.top_k))
    return Case(arguments, [(w2, _share_of_experts(m, ids))], _STATIC)


@_case
def sort_routes(m: Inputs, tokens: int) -> Case:
    return Case((m.routes(tokens).flatten(), m.experts))


@_case
def grouped_linear(m: Inputs, tokens: int) -> Case:
    w13, ids = m.expert_weights()[0], m.routes(tokens).flatten()
    sizes = ids.bincount(minlength=m.experts).int()
    return Case((m.random(len(ids), m.hidden), w13, sizes), [(w13, _share_of_experts(m, ids))])


@_case
def gather_rows(m: Inputs, tokens: int) -> Case:
    """Each expert in use, once."""
    w13, ids = m.expert_weights()[0], m.routes(tokens).unique()
    return Case((w13, ids), [(w13, _share_of_experts(m, ids))])


@_case
def silu_gate(m: Inputs, tokens: int) -> Case:
    return Case((m.random(tokens, m.top_k, m.width), m.random(tokens, m.top_k, m.width)))


@_case
def reduce_experts(m: Inputs, tokens: int) -> Case:
    return Case((m.random(tokens, m.top_k, m.hidden), m.floats(tokens, m.top_k)))


def _slots(m: Inputs, tokens: int) -> Tensor:
    """Each token is a sequence of its own. Slot 0 is left out, since vLLM takes it for padding."""
    return m.ints(range(1, tokens + 1))


def _conv_state(m: Inputs, tokens: int) -> Tensor:
    taps = m.config["linear_conv_kernel_dim"]
    return m.random(tokens + 1, taps - 1, m.channels).transpose(1, 2)


def _state(m: Inputs, tokens: int) -> Tensor:
    return m.floats(tokens + 1, m.value_heads, m.value_size, m.key_size)


def _updated(*pools: Tensor) -> list[tuple[Tensor, float]]:
    return [(pool, 2 * (len(pool) - 1) / len(pool)) for pool in pools]


def _gate_inputs(m: Inputs, tokens: int) -> tuple[Tensor, ...]:
    heads = m.value_heads
    return m.random(tokens, heads), m.random(tokens, heads), m.floats(heads) - 2, m.random(heads)


def _value_heads(m: Inputs, tokens: int) -> Tensor:
    return m.random(tokens, m.value_heads, m.value_size)


def _gdn_inputs(m: Inputs, tokens: int) -> tuple[Any, ...]:
    b, a, a_log, dt_bias = _gate_inputs(m, tokens)
    inputs = m.random(tokens, m.channels), _value_heads(m, tokens), b, a
    weights = m.weight("linear_attn.conv1d.weight")[:, 0], a_log, dt_bias, m.random(m.value_size)
    return *inputs, *weights, _EPS


@_case
def gdn_decode(m: Inputs, tokens: int) -> Case:
    pools = _conv_state(m, tokens), _state(m, tokens)
    return Case((*_gdn_inputs(m, tokens), *pools, _slots(m, tokens)), _updated(*pools), _STATIC)


@_case
def gdn_verify(m: Inputs, tokens: int) -> Case:
    """One sequence. It reads one recurrent state, and writes one for each token."""
    conv = m.random(tokens + 1, m.config["linear_conv_kernel_dim"] + tokens - 2, m.channels).mT
    batch = _slots(m, tokens)[None], m.ints([0, tokens]), m.ints([1])
    state = _state(m, tokens)
    traffic = [(conv, 2 / len(conv))]
    return Case((*_gdn_inputs(m, tokens), conv, state, *batch), traffic, _STATIC)


def _ring(m: Inputs, tokens: int) -> tuple[Tensor, ...]:
    """Each length is as common as any other, so one sequence in eight writes its state."""
    shape = tokens + 1, m.value_heads, 8
    lengths = m.ints([1 + (slot + 2) % 8 for slot in range(tokens + 1)])
    entries = m.floats(*shape, m.value_size), m.random(*shape, m.key_size) / m.key_size
    return *entries, m.floats(*shape).sigmoid(), lengths[:, None, None].repeat(1, shape[1], 1)


@_case
def gdn_replay(m: Inputs, tokens: int) -> Case:
    """The floor is one read of the states."""
    conv, state, ring = _conv_state(m, tokens), _state(m, tokens), _ring(m, tokens)
    traffic = [*_updated(conv), (state, tokens / len(state)), (ring, 0)]
    return Case((*_gdn_inputs(m, tokens), conv, state, *ring, _slots(m, tokens)), traffic, _STATIC)


@_case
def gdn_settle(m: Inputs, tokens: int) -> Case:
    """As before a prompt, whose ring is empty."""
    pools = _state(m, tokens), *_ring(m, tokens)
    pools[-1].zero_()
    return Case((*pools, _slots(m, tokens)), [(pools[:-1], 0)])


@_case
def gdn_conv(m: Inputs, tokens: int) -> Case:
    weight, state = m.weight("linear_attn.conv1d.weight")[:, 0], _conv_state(m, tokens)
    return Case((m.random(tokens, m.channels), weight, state, _slots(m, tokens)), _updated(state))


@_case
def gdn_delta_rule(m: Inputs, tokens: int) -> Case:
    qkv, state = m.random(tokens, m.channels), _state(m, tokens)
    return Case((qkv, *_gate_inputs(m, tokens), state, _slots(m, tokens)), _updated(state))


@_case
def gdn_prefill(m: Inputs, tokens: int) -> Case:
    pools, batch = (_conv_state(m, 1), _state(m, 1)), (_slots(m, 1), m.ints([0, tokens]))
    arguments = _value_heads(m, tokens), *_gdn_inputs(m, tokens), *pools, *batch
    return Case(arguments, _updated(*pools))


@_case
def gdn_gates(m: Inputs, tokens: int) -> Case:
    return Case(_gate_inputs(m, tokens))


@_case
def gdn_qk_map(m: Inputs, tokens: int) -> Case:
    query, key = m.random(2, tokens, m.key_heads, m.key_size)
    return Case((query, key, m.value_heads, True))


@_case
def gdn_recurrence(m: Inputs, tokens: int) -> Case:
    query, key = m.floats(2, tokens, m.value_heads, m.key_size, scale=m.key_size**-0.5)
    gates, state = m.floats(2, tokens, m.value_heads).sigmoid(), _state(m, tokens)
    arguments = query, key, _value_heads(m, tokens), *gates, state, _slots(m, tokens)
    return Case(arguments, _updated(state))


@_case
def gated_rms_norm(m: Inputs, tokens: int) -> Case:
    x, gate = _value_heads(m, tokens).float(), _value_heads(m, tokens)
    return Case((x, gate, m.random(m.value_size), _EPS))


@_case
def widen_and_square(m: Inputs, tokens: int) -> Case:
    return Case((m.random(tokens * m.heads, m.head_size),))


@_case
def apply_inverse_rms(m: Inputs, tokens: int) -> Case:
    rows = tokens * m.heads
    return Case((m.floats(rows, m.head_size), m.floats(rows), m.random(m.head_size), 1.0))


def _heads(m: Inputs, tokens: int, count: int) -> Tensor:
    return m.random(tokens, count, m.head_size)


def _rotation(m: Inputs, tokens: int) -> tuple[Tensor, Tensor]:
    """The positions, and a table of which each token reads a row."""
    rotated = int(m.head_size * m.config["rope_parameters"].get("partial_rotary_factor", 0.25))
    angles = m.random(tokens, rotated // 2)
    return m.ints(range(tokens), torch.int64), torch.cat([angles.cos(), angles.sin()], dim=1)


@_case
def qk_norm_rope(m: Inputs, tokens: int) -> Case:
    heads = _heads(m, tokens, m.heads), _heads(m, tokens, m.kv_heads)
    return Case((*heads, *m.random(2, m.head_size), _EPS, *_rotation(m, tokens)))


@_case
def rotary_embedding(m: Inputs, tokens: int) -> Case:
    heads = _heads(m, tokens, m.heads), _heads(m, tokens, m.kv_heads)
    positions, cos_sin = _rotation(m, tokens)
    return Case((*heads, positions, cos_sin), [(heads, 2 * cos_sin.shape[1] / m.head_size)])


@_case
def sigmoid_gate(m: Inputs, tokens: int) -> Case:
    return Case((_heads(m, tokens, m.heads), _heads(m, tokens, m.heads)))


def _caches(m: Inputs, length: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """Caches that `length` tokens fill, laid out as FlashAttention's, and their blocks."""
    blocks = -(-length // _BLOCK)
    both = m.random(2, blocks, _BLOCK, m.kv_heads, m.head_size).transpose(2, 3)
    return both.unbind(), m.ints(range(blocks)).flip(0)


def _attention(m: Inputs, tokens: int, length: int) -> Case:
    """One sequence, whose last tokens are the queries."""
    caches, blocks = _caches(m, length)
    sequence = blocks[None], m.ints([length]), m.head_size**-0.5, m.ints([0, tokens])
    arguments = (_heads(m, tokens, m.heads), *caches, *sequence)
    return Case(arguments, [(caches, length / (len(blocks) * _BLOCK))])


@_case
def paged_attention(m: Inputs, tokens: int) -> Case:
    return _attention(m, tokens, _CONTEXT + tokens)


@_case
def attention_prefill(m: Inputs, tokens: int) -> Case:
    return _attention(m, tokens, tokens)


@_case
def attention_decode(m: Inputs, tokens: int) -> Case:
    """Each token is a sequence of its own."""
    length, pages = _CONTEXT + 1, _CONTEXT // _BLOCK + 1
    caches, blocks = _caches(m, tokens * pages * _BLOCK)
    table = blocks.view(tokens, pages)
    heads = (_heads(m, tokens, count) for count in (m.heads, m.heads, m.kv_heads, m.kv_heads))
    rotation = *m.random(2, m.head_size), _EPS, *_rotation(m, tokens)
    sequences = table[:, -1].long() * _BLOCK, table, m.ints([length] * tokens), m.head_size**-0.5
    return Case((*heads, *rotation, *caches, *sequences), [(caches, length / (pages * _BLOCK))])


@_case
def write_kv(m: Inputs, tokens: int) -> Case:
    caches, blocks = _caches(m, tokens)
    new = _heads(m, tokens, m.kv_heads), _heads(m, tokens, m.kv_heads)
    slots = m.ints(range(tokens), torch.int64)
    return Case((*new, *caches, slots), [(caches, tokens / (len(blocks) * _BLOCK))])


@_case
def gather_kv(m: Inputs, tokens: int) -> Case:
    length = _CONTEXT + tokens
    caches, blocks = _caches(m, length)
    outputs = _heads(m, length, m.kv_heads), _heads(m, length, m.kv_heads)
    return Case((*caches, blocks, *outputs), [(caches, length / (len(blocks) * _BLOCK))])


def _block_copy(m: Inputs, tokens: int) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """The blocks that hold `tokens`, in every attention layer."""
    blocks, page = -(-tokens // _BLOCK), _BLOCK * m.kv_heads * m.head_size
    count = max(1, m.config["layer_types"].count("full_attention"))
    layers = [m.random(2, blocks, page) for _ in range(count)]
    return layers, m.ints(range(blocks)).flip(0), m.random(blocks, count, 2, page), m.ints([0])


@_case
def pack_blocks(m: Inputs, tokens: int) -> Case:
    return Case(_block_copy(m, tokens))


@_case
def scatter_blocks(m: Inputs, tokens: int) -> Case:
    layers, blocks, staging, flag = _block_copy(m, tokens)
    return Case((staging, blocks, layers, flag))
