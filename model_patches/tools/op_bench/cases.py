"""Each op's arguments at a model's shapes, and the bytes that it cannot avoid moving."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from corex_ops import SamplingSettings, pack_settings, planner, reference
from corex_ops.formats import QuantizedWeight, Weight, parts_of
from model_patches.blocks.draft_head import GROUPS
from model_patches.tools.op_bench.inputs import Inputs

_EPS = 1e-6
_CONTEXT, _BLOCK, _MOST_SEQUENCES, _MOST_VERIFIED = 2048, 16, 256, 16
_LONG_CONTEXT, _LONG_BLOCK, _VERIFIED = 65_536, 1088, 4
_STATE_FOR_EACH_TOKEN = (
    "attention_decode",
    "attention_decode_fp8",
    "attention_mixed",
    "attention_verify",
    "gdn_decode",
    "gdn_delta_rule",
    "gdn_recurrence",
    "gdn_replay",
    "gdn_settle",
)
_OF_THE_HEAD = "best_rows", "sample", "offer_tokens", "sample_offers"
_OFFERS = 64

# The cases that time an op a second time, on other inputs.
OP_OF_CASE = {
    "lm_head": "linear",
    **dict.fromkeys(("attention_long", "attention_long_fp8"), "paged_attention"),
    **dict.fromkeys(
        ("attention_decode_fp8", "attention_verify", "attention_mixed"), "attention_decode"
    ),
    "skewed_moe": "fused_moe",
    "one_expert_moe": "fused_moe",
}


def _bytes(value: Any) -> int:
    if isinstance(value, QuantizedWeight):
        return _bytes(parts_of(value))
    if isinstance(value, (list, tuple)):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


class Case:
    """`traffic` has the arguments that are not moved exactly once, each with the multiple that is.

    `options` are as the engine passes them, and for our op alone.
    """

    def __init__(
        self, *arguments: Any, traffic: Sequence[tuple[Any, float]] = (), **options: Any
    ) -> None:
        self.arguments, self.traffic, self.options = arguments, traffic, options

    def bytes_moved(self, result: Any) -> int:
        corrections = sum(_bytes(value) * (times - 1) for value, times in self.traffic)
        return round(_bytes(self.arguments) + _bytes(result) + corrections)


def function_of(name: str, ops: ModuleType) -> Callable[..., Any]:
    """What the case `name` calls, out of `corex_ops` or its references."""

    def up_then_down(x: Tensor, w13: Tensor, w2: Tensor, *routes: Tensor, **options: bool) -> Any:
        return ops.experts_down(
            ops.experts_up(x, w13, routes[0], **options), w2, *routes, **options
        )

    return up_then_down if name == "direct_routed" else getattr(ops, OP_OF_CASE.get(name, name))


def applies(name: str, tokens: int) -> bool:
    """A prompt has several tokens. A decode step holds megabytes of state for each."""
    if name == "gdn_prefill":
        return tokens > 1
    if name == "gdn_verify":
        return tokens <= _MOST_VERIFIED
    return tokens <= _MOST_SEQUENCES or name not in (*_STATE_FOR_EACH_TOKEN, *_OF_THE_HEAD)


def _input_norm(m: Inputs, t: int) -> tuple[Any, ...]:
    return m.random(t, m.hidden), m.random(t, m.hidden), m.random(m.hidden), _EPS


def _options(x: Tensor, weights: Sequence[Weight], top_k: int = 0) -> dict[str, Any]:
    """As a block would call the op."""
    described = [planner.describe(weight) for weight in weights]
    switches = planner.switches(x.device, x.dtype, described, top_k=top_k)
    return {"static_weights": True, "fp8_inputs": len(x) >= switches.fewest_fp8}


def _linear(m: Inputs, t: int) -> Case:
    weight = m.projection("linear_attn.out_proj.weight")
    x = m.random(t, weight.shape[1])
    return Case(x, [weight], **_options(x, [weight]))


def _norm_linear(m: Inputs, t: int) -> Case:
    inputs, name = _input_norm(m, t), "linear_attn.in_proj_{}.weight".format
    weights = [m.projection(name("qkvz")), m.weight(name("ba"))]
    return Case(*inputs, weights, **_options(inputs[0], weights))


def _rms_norm_into(m: Inputs, t: int) -> Case:
    x, residual, weight, eps = _input_norm(m, t)
    return Case(torch.empty_like(x), x, residual, weight, eps, traffic=[(residual, 2)])


def _in_use(m: Inputs, experts: Any, ids: Tensor) -> list[tuple[Any, float]]:
    return [(experts, len(ids.unique()) / m.experts)]


def _moe_block(m: Inputs, t: int, has_norm: bool = False, only_experts: int = 0) -> Case:
    inputs = _input_norm(m, t) if has_norm else (m.random(t, m.hidden),)
    x = reference.add_rms_norm(*inputs)[0] if has_norm else inputs[0]
    router, experts = m.weight("mlp.gate.weight"), m.expert_weights()
    top_k = only_experts or m.top_k
    if only_experts:
        router.zero_()  # Ties go to the lowest ids.
    _, ids = reference.topk_softmax(x.float() @ router.float().T, top_k, True)
    arguments = *inputs, router, *experts, m.shared_expert(), top_k, True
    return Case(*arguments, traffic=_in_use(m, experts, ids), **_options(x, experts, top_k))


def _direct(m: Inputs, t: int, stacks: slice) -> Case:
    """Of w13, of w2, or of both."""
    experts, ids = list(m.expert_weights())[stacks], m.routes(t)
    x = m.random(t, m.top_k, m.width) if stacks.start else m.random(t, m.hidden)
    weights = [m.floats(t, m.top_k)] if stacks.stop == 2 else []
    return Case(x, *experts, ids, *weights, traffic=_in_use(m, experts, ids), static_weights=True)


def _grouped_linear(m: Inputs, t: int) -> Case:
    w13, ids = m.expert_weights()[0], m.routes(t).flatten()
    sizes = ids.bincount(minlength=m.experts).int()
    return Case(m.random(len(ids), m.hidden), w13, sizes, traffic=_in_use(m, w13, ids))


def _gather_rows(m: Inputs, t: int) -> Case:
    """Each expert in use, once."""
    w13, ids = m.expert_weights()[0], m.routes(t).unique()
    return Case(w13, ids, traffic=_in_use(m, w13, ids))


def _conv_state(m: Inputs, t: int, drafts: int = 0) -> Tensor:
    return m.random(t + 1, m.config["linear_conv_kernel_dim"] - 1 + drafts, m.channels).mT


def _state(m: Inputs, t: int) -> Tensor:
    return m.floats(t + 1, m.value_heads, m.value_size, m.key_size)


def _stepping(
    m: Inputs, inputs: Sequence[Any], *pools: Tensor, rest: Any = (), **options: bool
) -> Case:
    """A sequence for each slot of the pools but 0, which vLLM takes for padding."""
    count = len(pools[0])
    traffic = [(pools, 2 * (count - 1) / count)]
    return Case(*inputs, *pools, m.ints(range(1, count)), *rest, traffic=traffic, **options)


def _gates(m: Inputs, t: int) -> tuple[Tensor, ...]:
    heads = m.value_heads
    return m.random(t, heads), m.random(t, heads), m.floats(heads) - 2, m.random(heads)


def _value_heads(m: Inputs, t: int) -> Tensor:
    return m.random(t, m.value_heads, m.value_size)


def _conv_inputs(m: Inputs, t: int) -> tuple[Tensor, Tensor]:
    return m.random(t, m.channels), m.weight("linear_attn.conv1d.weight")[:, 0]


def _gdn_inputs(m: Inputs, t: int) -> tuple[Any, ...]:
    (qkv, conv), (b, a, a_log, dt_bias) = _conv_inputs(m, t), _gates(m, t)
    return qkv, _value_heads(m, t), b, a, conv, a_log, dt_bias, m.random(m.value_size), _EPS


def _gdn_verify(m: Inputs, t: int) -> Case:
    """One sequence. It reads one recurrent state, and writes one for each token."""
    conv, slots = _conv_state(m, t, t - 1), m.ints([range(1, t + 1)])
    arguments = *_gdn_inputs(m, t), conv, _state(m, t), slots, m.ints([0, t]), m.ints([1])
    return Case(*arguments, traffic=[(conv, 2 / len(conv))], static_weights=True)


def _ring(m: Inputs, t: int) -> tuple[Tensor, ...]:
    """Each length is as common as any other, so one sequence in eight writes its state."""
    shape = t + 1, m.value_heads, 8
    lengths = m.ints([1 + (slot + 2) % 8 for slot in range(t + 1)])
    entries = m.floats(*shape, m.value_size), m.random(*shape, m.key_size) / m.key_size
    return *entries, m.floats(*shape).sigmoid(), lengths[:, None, None].repeat(1, shape[1], 1)


def _gdn_replay(m: Inputs, t: int) -> Case:
    """The floor is one read of the states."""
    conv, state, ring = _conv_state(m, t), _state(m, t), _ring(m, t)
    traffic = [(conv, 2 * t / (t + 1)), (state, t / (t + 1)), (ring, 0)]
    arguments = *_gdn_inputs(m, t), conv, state, *ring, m.ints(range(1, t + 1))
    return Case(*arguments, traffic=traffic, static_weights=True)


def _gdn_settle(m: Inputs, t: int) -> Case:
    """As before a prompt, whose ring is empty."""
    pools = _state(m, t), *_ring(m, t)
    pools[-1].zero_()
    return Case(*pools, m.ints(range(1, t + 1)), traffic=[(pools[:-1], 0)])


def _gdn_prefill(m: Inputs, t: int) -> Case:
    inputs = _value_heads(m, t), *_gdn_inputs(m, t)
    return _stepping(m, inputs, _conv_state(m, 1), _state(m, 1), rest=[m.ints([0, t])])


def _gdn_recurrence(m: Inputs, t: int) -> Case:
    query, key = m.floats(2, t, m.value_heads, m.key_size, scale=m.key_size**-0.5)
    gates = m.floats(2, t, m.value_heads).sigmoid()
    return _stepping(m, (query, key, _value_heads(m, t), *gates), _state(m, t))


def _heads(m: Inputs, t: int, *counts: int) -> list[Tensor]:
    return [m.random(t, count, m.head_size) for count in counts]


def _rotation(m: Inputs, t: int) -> tuple[Any, ...]:
    """The norms' weights and eps, the positions, and a table of which each token reads a row."""
    rotated = int(m.head_size * m.config["rope_parameters"].get("partial_rotary_factor", 0.25))
    angles = m.random(t, rotated // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return *m.random(2, m.head_size), _EPS, m.ints(range(t), torch.int64), table


def _rotary_embedding(m: Inputs, t: int) -> Case:
    heads, (*_, positions, table) = _heads(m, t, m.heads, m.kv_heads), _rotation(m, t)
    return Case(*heads, positions, table, traffic=[(heads, 2 * table.shape[1] / m.head_size)])


def _caches(
    m: Inputs, length: int, sequences: int = 1, block: int = _BLOCK, fp8: bool = False
) -> tuple[Any, Tensor, Any]:
    """Caches laid out as FlashAttention's, their block table, and the traffic of reading them."""
    pages = -(-length // block)
    pool = m.random(2, sequences * pages, block, m.kv_heads, m.head_size)
    caches = (pool.to(torch.float8_e4m3fn) if fp8 else pool).transpose(2, 3).unbind()
    table = m.ints(range(sequences * pages)).flip(0).view(sequences, pages)
    return caches, table, [(caches, length / (pages * block))]


def _attention(m: Inputs, t: int, cached: int = 0, **cache: Any) -> Case:
    """One sequence, whose last tokens are the queries."""
    caches, table, traffic = _caches(m, cached + t, **cache)
    sequence = table, m.ints([cached + t]), m.head_size**-0.5, m.ints([0, t])
    drafts = t if t <= _MOST_VERIFIED else 1
    return Case(*_heads(m, t, m.heads), *caches, *sequence, traffic=traffic, decode_queries=drafts)


def _long_context(m: Inputs) -> int:
    """A CPU would take minutes over a GPU's."""
    return _LONG_CONTEXT if m.device.type == "cuda" else 2 * _CONTEXT


def _attention_long(m: Inputs, t: int, fp8: bool = False) -> Case:
    """An agent's turn."""
    return _attention(m, t, _long_context(m), block=_LONG_BLOCK, fp8=fp8)


def _attention_decode(m: Inputs, t: int, queries: int = 1, fp8: bool = False) -> Case:
    """Each `queries` tokens are a sequence of their own."""
    starts = m.ints([*range(0, t, queries), t])
    caches, table, traffic = _caches(m, _CONTEXT + queries, len(starts) - 1, fp8=fp8)
    heads = _heads(m, t, m.heads, m.heads, m.kv_heads, m.kv_heads)
    slots = (table[:, -1:].long() * _BLOCK + m.ints(range(queries))).flatten()[:t]
    sequences = slots, table, _CONTEXT + starts.diff(), m.head_size**-0.5
    drafts = ((), starts, queries) if queries > 1 else ()
    return Case(*heads, *_rotation(m, t), *caches, *sequences, *drafts, traffic=traffic)


def _attention_mixed(m: Inputs, t: int) -> Case:
    """Each four tokens are a sequence, with a quarter of the last one's context, six in turn."""
    starts, longest = [*range(0, t, _VERIFIED), t], _long_context(m)
    contexts = [longest >> 2 * (b % 6) for b in range(len(starts) - 1)]
    return _layer(m, contexts, starts, lambda offsets: ((), offsets, _VERIFIED))


def _attention_prefill(m: Inputs, t: int) -> Case:
    case = _layer(m, [0], [0, t], lambda offsets: (offsets,))
    return Case(*_heads(m, t, m.heads), *case.arguments, traffic=case.traffic)


def _layer(
    m: Inputs, contexts: list[int], starts: list[int], rest: Callable[[Tensor], tuple[Any, ...]]
) -> Case:
    """The arguments that `attention_decode` and `attention_prefill` share, and then `rest`."""
    lengths = [
        context + end - first
        for context, (first, end) in zip(contexts, pairwise(starts), strict=True)
    ]
    pages = [0, *accumulate(-(-length // _LONG_BLOCK) for length in lengths)]
    caches, _, _ = _caches(m, pages[-1] * _LONG_BLOCK, block=_LONG_BLOCK)
    table = m.ints(pages[:-1])[:, None] + m.ints(range(-(-max(lengths) // _LONG_BLOCK)))
    places = zip(pages, contexts, lengths, strict=False)
    slots = [page * _LONG_BLOCK + i for page, first, end in places for i in range(first, end)]
    heads = _heads(m, len(slots), m.heads, m.heads, m.kv_heads, m.kv_heads)
    sequences = m.ints(slots, torch.int64), table, m.ints(lengths), m.head_size**-0.5
    arguments = *heads, *_rotation(m, len(slots)), *caches, *sequences, *rest(m.ints(starts))
    return Case(*arguments, traffic=[(caches, sum(lengths) / (pages[-1] * _LONG_BLOCK))])


def _write_kv(m: Inputs, t: int) -> Case:
    (caches, _, traffic), new = _caches(m, t), _heads(m, t, m.kv_heads, m.kv_heads)
    return Case(*new, *caches, m.ints(range(t), torch.int64), traffic=traffic)


def _gather_kv(m: Inputs, t: int) -> Case:
    caches, table, traffic = _caches(m, _CONTEXT + t)
    return Case(
        *caches, table[0], *_heads(m, _CONTEXT + t, m.kv_heads, m.kv_heads), traffic=traffic
    )


def _block_copy(m: Inputs, t: int, into_cache: bool = False) -> Case:
    """The blocks that hold the tokens, in every attention layer."""
    blocks, page = -(-t // _BLOCK), _BLOCK * m.kv_heads * m.head_size
    count = max(1, m.config["layer_types"].count("full_attention"))
    ends = [m.random(2, blocks, page) for _ in range(count)], m.random(blocks, count, 2, page)
    return Case(ends[into_cache], m.ints(range(blocks)).flip(0), ends[not into_cache], m.ints([0]))


def _best_rows(m: Inputs, t: int) -> Case:
    """It reads one row of the head for each group."""
    count = m.config["vocab_size"]
    head, rough = m.random(count, m.hidden), m.random(t, GROUPS, -(-count // GROUPS))
    return Case(m.random(t, m.hidden), head, rough, traffic=[(head, min(1, t * GROUPS / count))])


def _requests(m: Inputs, t: int) -> tuple[Tensor, ...]:
    settings = pack_settings([SamplingSettings(top_k=20, top_p=0.95)] * t, m.device)
    return settings, m.ints(range(t)), m.ints(range(t))


def _offer_tokens(m: Inputs, t: int) -> Case:
    """The first of two ranks."""
    size = m.config["vocab_size"]
    return Case(m.random(t, size // 2), 0, size, _OFFERS, *_requests(m, t))


def _sample_offers(m: Inputs, t: int) -> Case:
    """Each of two ranks offers its top 20."""
    offers = m.floats(2, t, _OFFERS, 2)
    offers[..., 1], offers[:, :, 20:, 0] = m.ints(range(2 * _OFFERS)).view(2, 1, -1), -torch.inf
    return Case(offers, m.config["vocab_size"], *_requests(m, t))


# Each takes the inputs and the number of tokens. The first kind's weights can be quantized.
QUANTIZED_CASES: dict[str, Callable[[Inputs, int], Case]] = {
    "linear": _linear,
    "norm_linear": _norm_linear,
    "fused_moe": _moe_block,
    "norm_fused_moe": partial(_moe_block, has_norm=True),
    "skewed_moe": lambda m, t: _moe_block(m, t, only_experts=m.top_k),
    "one_expert_moe": partial(_moe_block, only_experts=1),
    "direct_routed": partial(_direct, stacks=slice(0, 2)),
    "experts_up": partial(_direct, stacks=slice(0, 1)),
    "experts_down": partial(_direct, stacks=slice(1, 2)),
    "grouped_linear": _grouped_linear,
}
CASES: dict[str, Callable[[Inputs, int], Case]] = {
    **QUANTIZED_CASES,
    "lm_head": lambda m, t: Case(
        m.random(t, m.hidden), [m.weight("lm_head.weight")], static_weights=True
    ),
    "best_rows": _best_rows,
    "sample": lambda m, t: Case(m.random(t, m.config["vocab_size"]), *_requests(m, t)),
    "offer_tokens": _offer_tokens,
    "sample_offers": _sample_offers,
    "add_rms_norm": lambda m, t: Case(*_input_norm(m, t)),
    "rms_norm_into": _rms_norm_into,
    "topk_softmax": lambda m, t: Case(m.random(t, m.experts), m.top_k, True),
    "sort_routes": lambda m, t: Case(m.routes(t).flatten(), m.experts),
    "gather_rows": _gather_rows,
    "silu_gate": lambda m, t: Case(*m.random(2, t, m.top_k, m.width)),
    "reduce_experts": lambda m, t: Case(m.random(t, m.top_k, m.hidden), m.floats(t, m.top_k)),
    "gdn_decode": lambda m, t: _stepping(
        m, _gdn_inputs(m, t), _conv_state(m, t), _state(m, t), static_weights=True
    ),
    "gdn_verify": _gdn_verify,
    "gdn_replay": _gdn_replay,
    "gdn_settle": _gdn_settle,
    "gdn_conv": lambda m, t: _stepping(m, _conv_inputs(m, t), _conv_state(m, t)),
    "gdn_delta_rule": lambda m, t: _stepping(
        m, (m.random(t, m.channels), *_gates(m, t)), _state(m, t)
    ),
    "gdn_prefill": _gdn_prefill,
    "gdn_gates": lambda m, t: Case(*_gates(m, t)),
    "gdn_qk_map": lambda m, t: Case(*m.random(2, t, m.key_heads, m.key_size), m.value_heads, True),
    "gdn_recurrence": _gdn_recurrence,
    "gated_rms_norm": lambda m, t: Case(
        _value_heads(m, t).float(), _value_heads(m, t), m.random(m.value_size), _EPS
    ),
    "widen_and_square": lambda m, t: Case(m.random(t * m.heads, m.head_size)),
    "apply_inverse_rms": lambda m, t: Case(
        m.floats(t * m.heads, m.head_size), m.floats(t * m.heads), m.random(m.head_size), 1.0
    ),
    "qk_norm_rope": lambda m, t: Case(*_heads(m, t, m.heads, m.kv_heads), *_rotation(m, t)),
    "rotary_embedding": _rotary_embedding,
    "sigmoid_gate": lambda m, t: Case(*_heads(m, t, m.heads, m.heads)),
    "paged_attention": partial(_attention, cached=_CONTEXT),
    "attention_prefill": _attention_prefill,
    "attention_long": _attention_long,
    "attention_long_fp8": partial(_attention_long, fp8=True),
    "attention_decode": _attention_decode,
    "attention_decode_fp8": partial(_attention_decode, fp8=True),
    "attention_verify": partial(_attention_decode, queries=_VERIFIED),
    "attention_mixed": _attention_mixed,
    "write_kv": _write_kv,
    "gather_kv": _gather_kv,
    "pack_blocks": _block_copy,
    "scatter_blocks": partial(_block_copy, into_cache=True),
}
