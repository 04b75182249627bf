"""vLLM's GPU kernels for the same jobs. Each function takes our op's arguments and gives a call.

What an engine would hold ready, such as a joined weight, is made outside the call.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops import reference
from corex_ops.reference.gdn import split_heads
from model_patches.tools.op_bench.timer import Call

_LAYERS, _FLA = "model_executor.layers", "third_party.flash_linear_attention.ops"
_MODULES = {
    "gemma_add_rms_norm": "models.qwen3_5.nvidia.ops.fused_norm_quant",
    "rmsnorm_fn": f"{_FLA}.layernorm_guard",
    "fused_recurrent_gated_delta_rule_packed_decode": f"{_FLA}.fused_recurrent",
    "chunk_gated_delta_rule": f"{_FLA}.chunk",
    "fused_sigmoid_gate_mul": "kernels.triton.fused_sigmoid_gate_mul",
    "fused_topk": f"{_LAYERS}.fused_moe.router.fused_topk_router",
    "fused_experts": f"{_LAYERS}.fused_moe.fused_moe",
    "moe_align_block_size": f"{_LAYERS}.fused_moe.moe_align_block_size",
    "causal_conv1d_update": f"{_LAYERS}.mamba.ops.causal_conv1d",
    "fused_qk_rmsnorm_rope_gate": f"{_LAYERS}.fused_qk_norm_rope",
    **dict.fromkeys(
        ("flash_attn_varlen_func", "get_scheduler_metadata", "is_fa_version_supported"),
        "vllm_flash_attn",
    ),
}


@cache
def _load(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"vllm.{_MODULES.get(name, '_custom_ops')}"), name)


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    _load("moe_sum")  # Its module loads vLLM's compiled ops.
    torch.ops._C.silu_and_mul(out, gate_up)
    return out


def _call(name: str, *arguments: Any, **options: Any) -> "partial[Any]":
    return partial(_load(name), *arguments, **options)


def _gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Call:
    rows = x.flatten(0, 1).to(gate.dtype)
    return _call("rmsnorm_fn", rows, weight, None, z=gate.flatten(0, 1), eps=eps)


def _after_norm(then: Callable[..., Any], *arguments: Any) -> Call:
    norm = _call("gemma_add_rms_norm", *arguments[:4])
    return lambda: then(norm(), *arguments[4:])


def _project(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """vLLM leaves these to cuBLAS."""
    return [F.linear(x, weight) for weight in weights]


def _moe_block(
    x: Tensor, router: Tensor, w13: Tensor, w2: Tensor, shared: Any, *top: Any
) -> Tensor:
    """As in the engine, the shared expert runs beside the routed ones, on a stream of its own."""
    (gate, shared_w13, shared_w2), main, side = shared, torch.cuda.current_stream(), _side_stream()
    route, experts = _load("fused_topk"), _load("fused_experts")
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            down = F.linear(_silu_and_mul(F.linear(x, shared_w13)), shared_w2)
            gated = torch.sigmoid(F.linear(x, gate)) * down
        weights, ids, _ = route(x, F.linear(x, router), *top)
        routed = experts(x, w13, w2, weights, ids)
    finally:
        main.wait_stream(side)
    return routed + gated


@cache
def _side_stream() -> Any:
    return torch.cuda.Stream()


def _gdn_conv(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor) -> Call:
    """It writes its result over x."""
    return _call("causal_conv1d_update", x, state, weight, None, "silu", conv_state_indices=slots)


def _gdn_delta_rule(
    qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor, slots: Tensor
) -> "partial[object]":
    return _call(
        "fused_recurrent_gated_delta_rule_packed_decode",
        mixed_qkv=qkv,
        a=a,
        b=b,
        A_log=a_log,
        dt_bias=dt_bias,
        scale=state.shape[3] ** -0.5,
        initial_state=state,
        out=qkv.new_empty((len(qkv), 1, *state.shape[1:3])),
        ssm_state_indices=slots,
        use_qk_l2norm_in_kernel=True,
    )


def _gdn_prefill(out: Tensor, qkv: Tensor, gate: Tensor, b: Tensor, a: Tensor, *rest: Any) -> Call:
    """Without the convolution, and the kernel that splits the heads and computes the gates."""
    _, a_log, dt_bias, norm_weight, eps, _, state, *_ = rest
    heads = [x[None].contiguous() for x in split_heads(qkv, state)]
    beta, decay = reference.gdn_gates(b, a, a_log, dt_bias)[:, None]
    advance = _call(
        "chunk_gated_delta_rule",
        *heads,
        decay.log(),
        beta,
        initial_state=state[1:],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    norm = _gated_rms_norm(out, gate, norm_weight, eps)
    return lambda: (advance(), norm())


def _gdn_decode(qkv: Tensor, gate: Tensor, b: Tensor, a: Tensor, *rest: Any) -> Call:
    conv_weight, a_log, dt_bias, norm_weight, eps, conv_state, state, slots = rest
    convolve = _gdn_conv(qkv, conv_weight, conv_state, slots)
    advance = _gdn_delta_rule(qkv, b, a, a_log, dt_bias, state, slots)
    norm = _gated_rms_norm(advance.keywords["out"][:, 0], gate, norm_weight, eps)
    return lambda: (convolve(), advance(), norm())


def _qk_norm_rope(query: Tensor, key: Tensor, *rest: Any) -> Call:
    query_weight, key_weight, eps, positions, cos_sin = rest
    return _call(
        "fused_qk_rmsnorm_rope_gate",
        torch.cat([query, query], dim=2).flatten(1),  # each head, then its gate
        key.flatten(1),
        query_weight,
        key_weight,
        cos_sin,
        positions,
        eps,
        num_q_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_dim=query.shape[2],
        rotary_dim=cos_sin.shape[1],
        norm_beta=1.0,
    )


def _write_kv(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Call:
    caches, one = (keys.transpose(1, 2), values.transpose(1, 2)), torch.ones((), device=key.device)
    kind = "fp8" if keys.dtype == torch.float8_e4m3fn else "auto"
    return _call("reshape_and_cache_flash", key, value, *caches, slots, kind, one, one)


def _paged_attention(query: Tensor, keys: Tensor, values: Tensor, *sequences: Any) -> Call:
    """As its backend calls FlashAttention, but free to split keys as far as it likes.

    Its queries have the cache's dtype, and on Hopper an FP8 cache takes version 4 where that loads.
    """
    block_table, lengths, scale, starts = sequences
    version = 3 if torch.cuda.get_device_capability()[0] == 9 else 2
    most = {"max_seqlen_q": int(starts.diff().max()), "max_seqlen_k": int(lengths.max())}
    options: dict[str, Any] = {"cu_seqlens_q": starts, "causal": True, **most}
    if keys.dtype != query.dtype and _load("is_fa_version_supported")(4):
        version = 4
    if version == 3:
        options["scheduler_metadata"] = _load("get_scheduler_metadata")(
            len(lengths),
            num_heads_q=query.shape[1],
            num_heads_kv=keys.shape[1],
            headdim=query.shape[2],
            cache_seqlens=lengths,
            qkv_dtype=keys.dtype,
            page_size=keys.shape[2],
            **options,
        )
    if keys.dtype != query.dtype:
        ones = torch.ones((), device=query.device).expand(len(lengths), keys.shape[1])
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
    return _call(
        "flash_attn_varlen_func",
        query.to(keys.dtype),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        out=torch.empty_like(query),
        seqused_k=lengths,
        softmax_scale=scale,
        block_table=block_table,
        fa_version=version,
        **options,
    )


def _attention_layer(query: Tensor, gate: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Call:
    """Its four kernels. Beside an FP8 cache it would also round the queries."""
    *rotation, keys, values, slots, block_table, lengths, scale, starts = rest
    steps = (
        _qk_norm_rope(query, key, *rotation),
        _write_kv(key, value, keys, values, slots),
        _paged_attention(query, keys, values, block_table, lengths, scale, starts),
        KERNELS["sigmoid_gate"](query, gate),
    )
    return lambda: [step() for step in steps]


def _attention_decode(*arguments: Any) -> Call:
    shared, drafts, query = arguments[:15], arguments[15:], arguments[0]
    one_each = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
    return _attention_layer(*shared, drafts[1] if drafts else one_each)


KERNELS: dict[str, Callable[..., Call]] = {
    "add_rms_norm": partial(_call, "gemma_add_rms_norm"),
    "gated_rms_norm": _gated_rms_norm,
    "rms_norm_into": lambda out, *arguments: _call("fused_add_rms_norm", *arguments),
    "sigmoid_gate": lambda x, gate: _call("fused_sigmoid_gate_mul", x.flatten(1), gate.flatten(1)),
    "silu_gate": lambda x, gate: partial(_silu_and_mul, torch.cat([gate, x], -1).flatten(0, 1)),
    **dict.fromkeys(("linear", "lm_head"), lambda *arguments: partial(_project, *arguments)),
    "norm_linear": partial(_after_norm, _project),
    "topk_softmax": lambda logits, *top: _call("fused_topk", logits, logits, *top),
    "sort_routes": lambda ids, experts: _call("moe_align_block_size", ids[:, None], 16, experts),
    "direct_routed": lambda x, w13, w2, ids, w: _call("fused_experts", x, w13, w2, w, ids),
    # vLLM applies the weights in the GEMM before.
    "reduce_experts": lambda outputs, _: _call("moe_sum", outputs, outputs.sum(dim=1)),
    **dict.fromkeys(
        ("fused_moe", "skewed_moe", "one_expert_moe"), lambda *every: partial(_moe_block, *every)
    ),
    "norm_fused_moe": partial(_after_norm, _moe_block),
    "gdn_conv": _gdn_conv,
    "gdn_delta_rule": _gdn_delta_rule,
    "gdn_prefill": _gdn_prefill,
    "gdn_decode": _gdn_decode,
    "qk_norm_rope": _qk_norm_rope,
    "rotary_embedding": lambda query, key, positions, table: _call(
        "rotary_embedding", positions, query.flatten(1), key.flatten(1), key.shape[2], table, True
    ),
    "write_kv": _write_kv,
    **dict.fromkeys(("paged_attention", "attention_long", "attention_long_fp8"), _paged_attention),
    **dict.fromkeys(
        ("attention_decode", "attention_decode_fp8", "attention_verify", "attention_mixed"),
        _attention_decode,
    ),
    "attention_prefill": lambda out, *arguments: _attention_layer(*arguments),
}


def on_device(device: torch.device) -> dict[str, Callable[..., Call]]:
    """vLLM's official wheel has no CPU kernels."""
    return KERNELS if device.type == "cuda" else {}
