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
    "flash_attn_varlen_func": "vllm_flash_attn",
}


def _load(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"vllm.{_MODULES.get(name, '_custom_ops')}"), name)


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    torch.ops._C.silu_and_mul(out, gate_up)
    return out


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Call:
    return partial(_load("gemma_add_rms_norm"), x, residual, weight, eps)


def _gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Call:
    rows = x.flatten(0, 1).to(gate.dtype)
    return partial(_load("rmsnorm_fn"), rows, weight, None, z=gate.flatten(0, 1), eps=eps)


def _sigmoid_gate(x: Tensor, gate: Tensor) -> Call:
    return partial(_load("fused_sigmoid_gate_mul"), x.flatten(1), gate.flatten(1))


def _silu_gate(x: Tensor, gate: Tensor) -> Call:
    _load("moe_sum")  # Its module loads vLLM's compiled ops.
    return partial(_silu_and_mul, torch.cat([gate, x], dim=-1).flatten(0, 1))


def _linear(x: Tensor, weights: Sequence[Tensor]) -> Call:
    """vLLM leaves these to cuBLAS."""
    (weight,) = weights
    return partial(F.linear, x, weight)


def _norm_linear(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weights: Sequence[Tensor]
) -> Call:
    norm = _load("gemma_add_rms_norm")

    def call() -> object:
        normed = norm(x, residual, norm_weight, eps)
        return [F.linear(normed, weight) for weight in weights]

    return call


def _topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> Call:
    return partial(_load("fused_topk"), logits, logits, top_k, renormalize)


def _sort_routes(ids: Tensor, experts: int) -> Call:
    return partial(_load("moe_align_block_size"), ids[:, None], 16, experts)


def _direct_routed(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Call:
    return partial(_load("fused_experts"), x, w13, w2, weights, ids)


def _reduce_experts(outputs: Tensor, weights: Tensor) -> Call:
    """vLLM applies the weights in the GEMM before."""
    return partial(_load("moe_sum"), outputs, torch.empty_like(outputs[:, 0]).contiguous())


def _moe_block(
    router: Tensor, w13: Tensor, w2: Tensor, shared: Sequence[Tensor], top_k: int, renormalize: bool
) -> Callable[[Tensor], Tensor]:
    """As in the engine, the shared expert runs beside the routed ones, on a stream of its own."""
    route, experts = _load("fused_topk"), _load("fused_experts")
    gate, shared_w13, shared_w2 = shared

    def block(x: Tensor) -> Tensor:
        main, side = torch.cuda.current_stream(), _side_stream()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                down = F.linear(_silu_and_mul(F.linear(x, shared_w13)), shared_w2)
                gated = torch.sigmoid(F.linear(x, gate)) * down
            weights, ids, _ = route(x, F.linear(x, router), top_k, renormalize)
            routed = experts(x, w13, w2, weights, ids)
        finally:
            main.wait_stream(side)
        return routed + gated

    return block


@cache
def _side_stream() -> Any:
    return torch.cuda.Stream()


def _fused_moe(x: Tensor, *weights: Any) -> Call:
    return partial(_moe_block(*weights), x)


def _norm_fused_moe(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, *weights: Any
) -> Call:
    norm, block = _load("gemma_add_rms_norm"), _moe_block(*weights)
    return lambda: block(norm(x, residual, norm_weight, eps))


def _gdn_conv(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor) -> Call:
    """It writes its result over x."""
    update = _load("causal_conv1d_update")
    return partial(update, x, state, weight, None, "silu", conv_state_indices=slots)


def _gdn_delta_rule(
    qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor, slots: Tensor
) -> "partial[object]":
    return partial(
        _load("fused_recurrent_gated_delta_rule_packed_decode"),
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
    advance = partial(
        _load("chunk_gated_delta_rule"),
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
    return partial(
        _load("fused_qk_rmsnorm_rope_gate"),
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


def _rms_norm_into(out: Tensor, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Call:
    return partial(_load("fused_add_rms_norm"), x, residual, weight, eps)


def _rotary_embedding(query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> Call:
    heads = query.flatten(1), key.flatten(1), query.shape[2]
    return partial(_load("rotary_embedding"), positions, *heads, cos_sin, True)


def _write_kv(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Call:
    caches, one = (keys.transpose(1, 2), values.transpose(1, 2)), torch.ones((), device=key.device)
    return partial(_load("reshape_and_cache_flash"), key, value, *caches, slots, "auto", one, one)


def _paged_attention(query: Tensor, keys: Tensor, values: Tensor, *sequences: Any) -> Call:
    block_table, lengths, scale, starts = sequences
    return partial(
        _load("flash_attn_varlen_func"),
        query,
        keys.transpose(1, 2),
        values.transpose(1, 2),
        max_seqlen_q=len(query),
        cu_seqlens_q=starts,
        max_seqlen_k=int(lengths.max()),
        seqused_k=lengths,
        softmax_scale=scale,
        causal=True,
        block_table=block_table,
        fa_version=3 if torch.cuda.get_device_capability()[0] == 9 else 2,
    )


KERNELS: dict[str, Callable[..., Call]] = {
    "add_rms_norm": _add_rms_norm,
    "gated_rms_norm": _gated_rms_norm,
    "rms_norm_into": _rms_norm_into,
    "sigmoid_gate": _sigmoid_gate,
    "silu_gate": _silu_gate,
    "linear": _linear,
    "lm_head": _linear,
    "norm_linear": _norm_linear,
    "topk_softmax": _topk_softmax,
    "sort_routes": _sort_routes,
    "direct_routed": _direct_routed,
    "reduce_experts": _reduce_experts,
    "fused_moe": _fused_moe,
    "norm_fused_moe": _norm_fused_moe,
    "skewed_moe": _fused_moe,
    "one_expert_moe": _fused_moe,
    "gdn_conv": _gdn_conv,
    "gdn_delta_rule": _gdn_delta_rule,
    "gdn_prefill": _gdn_prefill,
    "gdn_decode": _gdn_decode,
    "qk_norm_rope": _qk_norm_rope,
    "rotary_embedding": _rotary_embedding,
    "write_kv": _write_kv,
    "paged_attention": _paged_attention,
    "attention_prefill": _paged_attention,
}


def on_device(device: torch.device) -> dict[str, Callable[..., Call]]:
    """vLLM's official wheel has no CPU kernels."""
    return KERNELS if device.type == "cuda" else {}
