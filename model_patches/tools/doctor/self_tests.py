"""One small call of each module's function, beside its definition in plain torch on the CPU."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops import reference
from corex_ops.reference.gdn import unit_length
from corex_ops.reference.linear import swiglu
from corex_ops.reference.moe import routed_linear
from corex_ops.reference.norm import normalized

# A function's definition, and then its arguments. What either changes in place is compared too.
Case = tuple[Any, ...]
Cases = dict[str, dict[str, Case]]

# A few units in the last place of float16, for values near 1.
_TOLERANCE = 5e-3
_EPS, _BLOCK = 1e-6, 4


def _half(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def _matrix(*shape: int) -> Tensor:
    return _half(*shape) / shape[-1] ** 0.5


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return reference.linear(x, [weight], bias)


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order = ids.flatten().argsort(stable=True)
    return order.argsort().int(), order.int(), ids.flatten().bincount(minlength=experts).int()


def _combine(rows: Tensor, weights: Tensor, *_: int) -> Tensor:
    return reference.reduce_experts(rows.unflatten(0, weights.shape), weights, "unrounded")


def _experts(x: Tensor, logits: Tensor, w13: Tensor, w2: Tensor, top_k: int, *_: object) -> Tensor:
    weights, ids = reference.topk_softmax(logits, top_k, True)
    return reference.experts_down(reference.experts_up(x, w13, ids), w2, ids, weights)


def _moe_cases() -> Cases:
    experts, top_k, hidden, width = 6, 3, 64, 32
    w13, w2 = _matrix(experts, 2 * width, hidden), _matrix(experts, hidden, width)
    x, logits, ids = _half(2, hidden), _half(2, experts), _ints([4, 0, 5], [5, 1, 4])
    rows, weights = _half(2 * top_k, hidden), torch.rand(2, top_k).half()
    src_dst, dst_src, sizes = _sort(ids, experts)
    routing = (reference.topk_softmax, logits, top_k, True)

    def up(x: Tensor, w13: Tensor, ids: Tensor) -> Tensor:
        return reference.experts_up(x, w13, ids[None], gated=False)[0]

    def down(activated: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return reference.experts_down(activated[None], w2, ids[None], weights[None])

    def reduce(order: str, rows: Tensor, weights: Tensor) -> Tensor:
        return reference.reduce_experts(rows[None], weights[None], order)

    def grouped(rows: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
        return routed_linear(rows[None], weight, torch.repeat_interleave(sizes)[None])[0]

    return {
        "corex_moe_topk_softmax": {"moe_topk_softmax": routing},
        "corex_moe_direct_routed": {
            "w13": (up, x[:1], w13, ids[0]),
            "w2_reduce": (down, _half(top_k, width), w2, ids[0], weights[0]),
        },
        "corex_moe_weight_gather": {"gather": (lambda a, b, i: (a[i], b[i]), w13, w2, ids[0])},
        "corex_moe_exact_reduce": {
            order: (partial(reduce, order), rows[:top_k], weights[0])
            for order in ("serial_float", "tree_float", "serial_half")
        },
        "corex_moe_index_combine": {
            "moe_compute_index": (_sort, ids, experts),
            "moe_combine_result": (_combine, rows, weights, 2, top_k),
        },
        "ix_unified_bridge": {
            "moe_topk_softmax": routing,
            "moe_gen_idx": (
                lambda *_: (src_dst, dst_src, sizes, sizes.cumsum(0).int()),
                ids,
                experts,
            ),
            "moe_expand_input": (lambda *_: x[dst_src // top_k], x, dst_src, src_dst, top_k),
            "moe_group_gemm": (grouped, rows, w13, sizes),
            "moe_combine_result": (_combine, rows, weights),
            "fused_moe_forward": (_experts, x, logits, w13, w2, top_k, experts, True),
        },
    }


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    """From a zero state, which is kept as (B, Hv, Dk, Dv)."""
    state, outputs = torch.zeros(len(key), key.shape[2], key.shape[3], value.shape[3]), []
    for q, k, v, g, b in zip(
        *(x.float().unbind(1) for x in (query, key, value, log_decay, beta)), strict=True
    ):
        state = state * g.exp()[..., None, None]
        delta = b[..., None] * (v - (state * k[..., None]).sum(-2))
        state = state + k[..., None] * delta[..., None, :]
        outputs.append((state * q[..., None]).sum(-2) * key.shape[3] ** -0.5)
    return torch.stack(outputs, dim=1).half(), state


def _gdn_cases() -> Cases:
    batch, tokens, key_heads, heads, key_size, value_size = 2, 7, 2, 4, 16, 24
    channels = 2 * key_heads * key_size + heads * value_size
    gating = _half(batch, heads), _half(batch, heads), _half(heads), _half(heads)
    keys = _half(batch, key_heads, key_size), _half(batch, key_heads, key_size)
    state = torch.randn(batch, heads, key_size, value_size)
    history = _half(batch, channels, 3).float()
    prompt = (
        *(unit_length(_half(batch, tokens, heads, key_size)).half() for _ in "qk"),
        _half(batch, tokens, heads, value_size),
        -torch.rand(batch, tokens, heads),
        torch.rand(batch, tokens, heads).half(),
    )

    def convolve(state: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return reference.gdn_conv(x[..., 0], weight, state)[..., None]

    def map_heads(query: Tensor, key: Tensor, heads: int) -> Tensor:
        both = torch.stack([query.float() * key_size**-0.5, key.float()])
        return both.repeat_interleave(heads // key_heads, dim=2)

    def step(
        state: Tensor, qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, bias: Tensor
    ) -> Tensor:
        return reference.gdn_delta_rule(qkv, b, a, a_log, bias, state.transpose(2, 3))

    def gated(x: Tensor, gate: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
        return (weight * x * inverse * F.silu(gate.float())).half()

    return {
        "corex_gdn_causal_conv": {
            "causal_conv_update": (
                convolve,
                history,
                _half(batch, channels, 1),
                _matrix(channels, 4),
            )
        },
        "corex_gdn_beta_decay": {
            "beta_decay": (partial(reference.gdn_gates, round_beta=True), *gating)
        },
        "corex_gdn_qk_map": {"qk_map": (map_heads, *keys, heads)},
        "corex_gdn_packed_decode": {
            "packed_decode": (step, state, _half(batch, channels), *gating)
        },
        "corex_gdn_gated_norm": {
            "apply_inverse": (gated, torch.randn(3, 24), _half(3, 24), _half(24), torch.rand(3, 1))
        },
        "corex_gdn_chunk_recurrent": {
            "torch_chunk_gated_delta_rule": (_delta_rule, *prompt, 4),
            "torch_recurrent_gated_delta_rule": (_delta_rule, *prompt),
        },
    }


def _cached(keys: Tensor, values: Tensor, table: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """A sequence's keys and values, each (length, Hkv, D)."""
    key = keys[table.flatten()].permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
    return key[:length], values[table.flatten()].permute(0, 3, 1, 2).flatten(0, 1)[:length]


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    key, value = (x.float().repeat_interleave(group, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    scores += torch.full_like(scores, -torch.inf).triu(len(key) - len(query) + 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).half(), scores.logsumexp(-1).T


def _store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys[slots // _BLOCK, :, :, slots % _BLOCK] = key.unflatten(2, (-1, keys.shape[-1]))
    values[slots // _BLOCK, :, :, slots % _BLOCK] = value


def _attention_cases() -> Cases:
    tokens, length, size, scale = 3, 7, 32, 0.2
    caches, table = (_half(4, 2, size // 8, _BLOCK, 8), _half(4, 2, size, _BLOCK)), _ints(3, 1)
    query, key, value = _half(tokens, 4, size), _half(tokens, 2, size), _half(tokens, 2, size)
    old_key, old_value = _cached(*caches, table, length)
    gathered = old_key.permute(1, 2, 0).float(), old_value.transpose(0, 1).float()
    extended = _attend(query, torch.cat([old_key, key]), torch.cat([old_value, value]), scale)
    attended, _ = _attend(query, old_key, old_value, scale)
    out = torch.zeros_like(query)
    store = (_store, key, value, *caches, torch.tensor([13, 2, 7]))

    def prefill(query: Tensor, keys: Tensor, values: Tensor, out: Tensor, *_: object) -> None:
        out.copy_(attended)

    def decode(out: Tensor, *_: object) -> None:
        out.copy_(attended[-1:])

    def scaled(x: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
        return (x * inverse * (1 + weight.float())).half()

    spans = _ints(0, tokens), _ints(0, length), tokens, length
    context = table[None], _ints(length), _BLOCK, length
    return {
        "corex_attn_head_rms_norm": {
            "prepare": (lambda x: (x.float(), x.float().square()), _half(3, size)),
            "apply_inverse": (scaled, torch.randn(3, size), _half(size), torch.rand(3, 1)),
        },
        "corex_paged_kv_gather": {"gather": (lambda *_: gathered, *caches, table, length)},
        "corex_fused_paged_prefill": {
            "forward": (lambda *_: extended, query, key, value, *caches, table, length, scale)
        },
        "ix_unified_bridge": {
            "reshape_and_cache": store,
            "flash_attn_prefill": (prefill, query, *caches, out, table[None], *spans, True, scale),
            "paged_attention": (decode, out[-1:], query[-1:], *caches, 2, scale, *context),
        },
        "ix_full_bridge": {"reshape_and_cache": store},
    }


def _transfer_cases() -> Cases:
    layers, staging, pool = (
        [_half(2, 5, 16) for _ in range(3)],
        _half(2, 3, 2, 16),
        _half(5, 3, 2, 16),
    )
    ids, flag = _ints(4, 1), _ints(0)

    def pack(layers: list[Tensor], ids: Tensor, staging: Tensor, *_: object) -> None:
        staging.copy_(torch.stack(layers).permute(2, 0, 1, 3)[ids])

    def scatter(staging: Tensor, ids: Tensor, layers: list[Tensor], *_: object) -> None:
        for layer, rows in zip(layers, staging.unbind(1), strict=True):
            layer[:, ids] = rows.transpose(0, 1)

    def cpu_gather(pool: Tensor, ids: Tensor, staging: Tensor, count: int) -> None:
        staging.copy_(pool[ids])

    def cpu_scatter(staging: Tensor, pool: Tensor, ids: Tensor, count: int) -> None:
        pool[ids] = staging

    return {
        "corex_block_major_kv_transfer": {
            "pack": (pack, layers, ids, staging, flag, 2),
            "scatter": (scatter, staging, ids, layers, flag, 2),
            "check_error": (lambda flag: None, flag),
            "cpu_gather": (cpu_gather, pool, ids.long(), staging, 2),
            "cpu_scatter": (cpu_scatter, staging, pool, ids.long(), 2),
        }
    }


def _layer_cases() -> Cases:
    x, other, weight = _half(3, 64), _half(3, 64), _half(64)

    def norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        out.copy_(normalized(x, eps) * weight)

    def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        norm(x, residual.add_(x), weight, eps)

    def activate(x: Tensor, out: Tensor) -> None:
        out.copy_(swiglu(x))

    def rotate(
        positions: Tensor, query: Tensor, key: Tensor, size: int, table: Tensor, _: bool
    ) -> None:
        cos, sin = table[positions, None].float().chunk(2, dim=-1)
        for heads in (query.unflatten(1, (-1, size)), key.unflatten(1, (-1, size))):
            first, second = heads.float().chunk(2, dim=-1)
            heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    both = {
        "rms_norm": (norm, other, x, weight, _EPS),
        "fused_add_rms_norm": (add_norm, x, other, weight, _EPS),
        "rotary_embedding": (rotate, torch.tensor([4, 0, 2]), x, other, 16, _half(5, 16), True),
    }
    return {
        "ix_unified_bridge": both
        | {"silu_and_mul": (swiglu, x), "linear": (_linear, x, _matrix(16, 64), _half(16))},
        "ix_full_bridge": both | {"silu_and_mul": (activate, x, _half(3, 32))},
    }


@cache
def cases() -> dict[tuple[str, str], Case]:
    """By module and function."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        families = _moe_cases(), _gdn_cases(), _attention_cases(), _transfer_cases(), _layer_cases()
    return {
        (module, function): case
        for family in families
        for module, functions in family.items()
        for function, case in functions.items()
    }


def _copy(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_copy(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value.cpu()] if isinstance(value, Tensor) else []


def _compare(what: str, actual: Any, expected: Any) -> None:
    for index, (ours, truth) in enumerate(zip(_tensors(actual), _tensors(expected), strict=True)):
        if (ours.shape, ours.dtype) != (truth.shape, truth.dtype):
            raise AssertionError(
                f"{what} {index} is {ours.dtype} {tuple(ours.shape)}; "
                f"expected {truth.dtype} {tuple(truth.shape)}"
            )
        if not torch.allclose(ours.float(), truth.float(), _TOLERANCE, _TOLERANCE):
            error = (ours.float() - truth.float()).abs().max()
            raise AssertionError(f"{what} {index} differs from the reference by {error:.3g}")


def run(module: str, name: str, function: Callable[..., Any], device: torch.device) -> None:
    """Raises if `function` does not do what the function `name` of `module` must."""
    definition, *arguments = cases()[module, name]
    ours = _copy(arguments, "cpu" if name.startswith("cpu_") else device)
    theirs = _copy(arguments, "cpu")
    actual, expected = function(*ours), definition(*theirs)
    if expected is not None:
        _compare("result", actual, expected)
    _compare("tensor argument", ours, theirs)
