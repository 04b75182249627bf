"""One small call of each module's function, on the kernels and then in plain torch on the CPU."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import corex_ops
from corex_ops import ops, reference
from corex_ops.reference.gdn import unit_length
from model_patches.engine.patches import replaced

# Each function's arguments. Where two modules use one name differently, the key has the module too.
Cases = dict[str, tuple[Any, ...]]

# A few units in the last place of float16, for values near 1.
_TOLERANCE = 5e-3
_EPS, _BLOCK = 1e-6, 4


def _half(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def _matrix(*shape: int) -> Tensor:
    return _half(*shape) / shape[-1] ** 0.5


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _moe_cases() -> Cases:
    experts, top_k, hidden, width = 6, 3, 64, 32
    w13, w2 = _matrix(experts, 2 * width, hidden), _matrix(experts, hidden, width)
    x, logits, ids = _half(2, hidden), _half(2, experts), _ints([4, 0, 5], [5, 1, 4])
    rows, weights = _half(2 * top_k, hidden), torch.rand(2, top_k).half()
    src_dst, dst_src, sizes = reference.sort_routes(ids.flatten(), experts)
    return {
        "moe_topk_softmax": (logits, top_k, True),
        "w13": (x[:1], w13, ids[0]),
        "w2_reduce": (_half(top_k, width), w2, ids[0], weights[0]),
        "corex_moe_weight_gather.gather": (w13, w2, ids[0]),
        **dict.fromkeys(("serial_float", "tree_float", "serial_half"), (rows[:top_k], weights[0])),
        **dict.fromkeys(("moe_compute_index", "moe_gen_idx"), (ids, experts)),
        "corex_moe_index_combine.moe_combine_result": (rows, weights, 2, top_k),
        "moe_expand_input": (x, dst_src, src_dst, top_k),
        "moe_group_gemm": (rows, w13, sizes),
        "moe_combine_result": (rows, weights),
        "fused_moe_forward": (x, logits, w13, w2, top_k, experts, True),
    }


def _gdn_cases() -> Cases:
    batch, tokens, key_heads, heads, key_size, value_size = 2, 7, 2, 4, 16, 24
    channels = 2 * key_heads * key_size + heads * value_size
    gating = _half(batch, heads), _half(batch, heads), _half(heads), _half(heads)
    state, history = torch.randn(batch, heads, key_size, value_size), _half(batch, channels, 3)
    query, key = unit_length(_half(2, batch, tokens, heads, key_size)).half()
    g, beta = torch.rand(2, batch, tokens, heads)
    prompt = query, key, _half(batch, tokens, heads, value_size), -g, beta.half()
    return {
        "causal_conv_update": (history.float(), _half(batch, channels, 1), _matrix(channels, 4)),
        "beta_decay": gating,
        "qk_map": (*_half(2, batch, key_heads, key_size), heads),
        "packed_decode": (state, _half(batch, channels), *gating),
        "apply_inverse": (torch.randn(3, 24), _half(3, 24), _half(24), torch.rand(3, 1)),
        "torch_chunk_gated_delta_rule": prompt,
        "torch_recurrent_gated_delta_rule": prompt,
    }


def _attention_cases() -> Cases:
    tokens, length, size, scale = 3, 7, 32, 0.2
    caches, table = (_half(4, 2, size // 8, _BLOCK, 8), _half(4, 2, size, _BLOCK)), _ints(3, 1)
    query, key, value = _half(tokens, 4, size), _half(tokens, 2, size), _half(tokens, 2, size)
    out, spans = torch.zeros_like(query), (_ints(0, tokens), _ints(0, length), tokens, length)
    context = table[None], _ints(length), _BLOCK, length
    layers, staging, pool = list(_half(3, 2, 5, 16)), _half(2, 3, 2, 16), _half(5, 3, 2, 16)
    return {
        "gather": (*caches, table, length),
        "forward": (query, key, value, *caches, table, length, scale),
        "reshape_and_cache": (key, value, *caches, torch.tensor([13, 2, 7])),
        "flash_attn_prefill": (query, *caches, out, table[None], *spans, True, scale),
        "paged_attention": (out[-1:], query[-1:], *caches, 2, scale, *context),
        "pack": (layers, table, staging, _ints(0), 2),
        "scatter": (staging, table, layers, _ints(0), 2),
        "check_error": (_ints(0),),
        "cpu_gather": (pool, table.long(), staging, 2),
        "cpu_scatter": (staging, pool, table.long(), 2),
    }


def _layer_cases() -> Cases:
    x, other, weight = _half(3, 64), _half(3, 64), _half(64)
    return {
        "prepare": (x,),
        "corex_attn_head_rms_norm.apply_inverse": (x.float(), weight, torch.rand(3, 1)),
        "rms_norm": (other, x, weight, _EPS),
        "fused_add_rms_norm": (x, other, weight, _EPS),
        "rotary_embedding": (torch.tensor([4, 0, 2]), x, other, 16, _half(5, 16), True),
        "silu_and_mul": (x,),
        "ix_full_bridge.silu_and_mul": (x, _half(3, 32)),
        "linear": (x, _matrix(16, 64), _half(16)),
    }


@cache
def _cases() -> Cases:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _moe_cases() | _gdn_cases() | _attention_cases() | _layer_cases()


def _copy(arguments: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)


def _compare(what: str, actual: Any, expected: Any) -> None:
    def in_one_line(problem: str) -> str:
        return f"{what} differs from the reference: {' '.join(problem.split())}"

    torch.testing.assert_close(
        actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, check_device=False, msg=in_one_line
    )


def run(module: str, name: str, function: Callable[..., Any], device: torch.device) -> None:
    """Raises if `function` gives or changes something else once every op is its reference."""
    arguments = _cases().get(f"{module}.{name}") or _cases()[name]
    ours = _copy(arguments, "cpu" if name.startswith("cpu_") else device)
    actual, theirs = function(*ours), _copy(arguments, "cpu")
    with ExitStack() as swapped:
        for family in filter(inspect.ismodule, vars(ops).values()):
            for op in vars(family).keys() & vars(reference).keys() & {*corex_ops.__all__}:
                swapped.enter_context(replaced(family, op, getattr(reference, op)))
        _compare("the result", actual, function(*theirs))
    _compare("an argument", ours, theirs)
