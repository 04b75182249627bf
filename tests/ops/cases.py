"""Valid arguments for every op, at any token count."""

from itertools import accumulate

import torch

from tests.ops.paged import cache_ops
from tests.ops.requests import sampling_ops


def moe_weights(make, hidden, width, experts, shared_width):
    shared = [(1, hidden), (2 * shared_width, hidden), (hidden, shared_width)]
    return {
        "router": make.matrix(experts, hidden),
        "w13": make.matrix(experts, 2 * width, hidden),
        "w2": make.matrix(experts, hidden, width),
        "shared": [make.matrix(*shape) for shape in shared] if shared_width else [],
    }


def input_norm(make, tokens, hidden):
    return {"residual": make(tokens, hidden), "norm_weight": make(hidden, scale=0.2), "eps": 1e-6}


def gdn_arguments(
    make, tokens, slots, key_heads=2, heads=4, key_size=128, value_size=128, taps=4, state=None
):
    channels = 2 * key_heads * key_size + heads * value_size
    return {
        "qkv": make(tokens, channels),
        "gate": make(tokens, heads, value_size),
        "b": make(tokens, heads),
        "a": make(tokens, heads),
        "conv_weight": make.matrix(channels, taps),
        "a_log": make(heads, dtype=torch.float32) - 2,
        "dt_bias": make(heads),
        "norm_weight": make(value_size, scale=0.2) + 1,
        "eps": 1e-6,
        "conv_state": make(slots, taps - 1, channels).transpose(1, 2),
        "state": make(slots, heads, value_size, key_size, dtype=state or torch.float32),
    }


def draft_arguments(make, lengths, most, **sizes):
    """Sequences of up to `most` tokens, each with slots of its own after the null one."""
    count = len(lengths)
    gdn = gdn_arguments(make, sum(lengths), 1 + count * most, **sizes)
    slots, channels, history = gdn["conv_state"].shape
    return gdn | {
        "conv_state": make(slots, history + most - 1, channels).transpose(1, 2),
        "slots": make.ints(list(range(count * most, 0, -1))).view(count, most),
        "starts": make.ints([0, *accumulate(lengths)]),
        "accepted": make.ints([1 + (b + 1) % most for b in range(count)]),
        "null_slot": 0,
    }


def ring_arguments(make, state, entries, most=1):
    """Rings of every length, beside the pool `state`."""
    slots, heads, value_size, key_size = state.shape
    return {
        "writes": make(slots, heads, entries, value_size, dtype=torch.float32),
        "keys": make.matrix(slots, heads, entries, key_size),
        "decays": make(slots, heads, entries, dtype=torch.float32).sigmoid_(),
        "counts": make.ids(entries + 1, slots, heads, most),
    }


def delta_rule_arguments(gdn):
    return {name: gdn[name] for name in ("qkv", "b", "a", "a_log", "dt_bias", "state")}


def conv_arguments(gdn):
    return {"x": gdn["qkv"], "weight": gdn["conv_weight"], "state": gdn["conv_state"]}


def every_op(make, tokens):
    """Sizes at which half precision on a GPU takes the tuned kernels."""
    hidden, width, experts, top_k = 256, 64, 16, 4
    x, norm = make(tokens, hidden), input_norm(make, tokens, hidden)
    moe = moe_weights(make, hidden, width, experts, width)
    routing = {"top_k": top_k, "renormalize": True}
    ids, scores = make.ids(experts, tokens, top_k), make(tokens, top_k, dtype=torch.float32)
    gdn = gdn_arguments(make, tokens, tokens + 2)
    slots = {"slots": make.ints(list(range(tokens + 1, 1, -1))), "null_slot": 0}
    ragged = {"slots": make.ints([1, 0]), "starts": make.ints([0, min(tokens, 1), tokens])}
    ring = ring_arguments(make, gdn["state"], 4)
    heads = {"x": make(tokens, 4, 128), "gate": make(tokens, 4, 128)}
    weights = {"weights": [make.matrix(96, hidden), make.matrix(7, hidden)]}
    keys = {"query": make.matrix(tokens, 2, 128), "key": make.matrix(tokens, 2, 128)}
    gates = {"beta": make(tokens, 4).sigmoid_(), "decay": make(tokens, 4).sigmoid_()}
    return {
        "rms_norm_into": {
            "out": make(tokens, hidden),
            "x": x,
            "residual": norm["residual"],
            "weight": make(hidden),
            "eps": 1e-6,
        },
        "widen_and_square": {"x": x},
        "apply_inverse_rms": {
            "x": x,
            "inverse": make(tokens, dtype=torch.float32),
            "weight": make(hidden),
            "gate": make(tokens, hidden),
        },
        "sort_routes": {"ids": ids.flatten(), "experts": experts},
        "gather_rows": {"source": make(3, 4, 128), "ids": make.ids(3, tokens)},
        "grouped_linear": {
            "x": x,
            "weight": moe["w13"][:3],
            "sizes": make.ints([tokens // 2, 0, tokens - tokens // 2]),
        },
        "gdn_gates": {name: gdn[name] for name in ("b", "a", "a_log", "dt_bias")},
        "gdn_qk_map": keys | {"heads": 4, "normalize": True},
        "gdn_recurrence": keys | {"value": heads["x"]} | gates | {"state": gdn["state"]} | slots,
        "add_rms_norm": {"x": x} | norm,
        "gated_rms_norm": heads | {"weight": make(128), "eps": 1e-6},
        "sigmoid_gate": heads,
        "silu_gate": heads,
        "linear": {"x": x} | weights,
        "norm_linear": {"x": x} | norm | weights,
        "best_rows": {"x": x, "weight": make.matrix(100, hidden), "rough": make(tokens, 7, 16)},
        "topk_softmax": {"logits": make(tokens, experts)} | routing,
        "experts_up": {"x": x, "w13": moe["w13"], "ids": ids},
        "experts_down": {
            "activated": make(tokens, top_k, width),
            "w2": moe["w2"],
            "ids": ids,
            "weights": scores,
        },
        "reduce_experts": {"outputs": make(tokens, top_k, hidden), "weights": scores},
        "fused_moe": {"x": x} | moe | routing,
        "norm_fused_moe": {"x": x} | norm | moe | routing,
        "gdn_conv": conv_arguments(gdn) | slots,
        "gdn_delta_rule": delta_rule_arguments(gdn) | slots,
        "gdn_decode": gdn | slots,
        "gdn_verify": draft_arguments(make, [2] * (tokens // 2) + [1] * (tokens % 2), 2),
        "gdn_replay": gdn | ring | slots,
        "gdn_settle": {"state": gdn["state"]} | ring | slots,
        "gdn_prefill": {"out": make(tokens, 4, 128)} | gdn | ragged | ring,
        **cache_ops(make, tokens),
        **sampling_ops(make, tokens),
        "qk_norm_rope": {
            "query": make(tokens, 4, 256),
            "key": make(tokens, 2, 256),
            "query_weight": make(256),
            "key_weight": make(256),
            "eps": 1e-6,
            "positions": make.ids(50, tokens, dtype=torch.int64),
            "cos_sin": make(50, 64),
        },
    }
