"""Routing and experts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from corex_ops.formats import QuantizedWeight, Weight, dequantize
from corex_ops.reference.linear import product, swiglu
from corex_ops.reference.norm import add_rms_norm, widen
from corex_ops.support import may_read_values

_GATHERED_BYTES = 256 << 20


def topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    wide = widen(logits)
    scores = wide.nan_to_num(nan=torch.finfo(wide.dtype).min).softmax(dim=-1)
    scores, ids = scores.sort(dim=-1, descending=True, stable=True)
    weights = scores[:, :top_k].contiguous()
    if renormalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights, ids[:, :top_k].to(torch.int32)


def split_for_gathering(bytes_each: int, x: Tensor, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Parts of x and ids that gather a bounded amount of weights, if a row gathers `bytes_each`."""
    step = max(1, _GATHERED_BYTES // max(1, bytes_each))
    return list(zip(x.split(step), ids.split(step), strict=True))


def routed_linear(inputs: Tensor, weight: Weight, ids: Tensor) -> Tensor:
    """Each of `inputs` (T, K, in) times its expert in `weight` (E, out, in); zero for an id < 0.

    This is one `F.linear` for each expert in use. Where the ids cannot be read, the experts are
    gathered and multiplied with `bmm`, a bounded number at a time.
    """
    rows, flat = inputs.flatten(0, 1), ids.flatten().long()
    if not may_read_values(ids):
        # Dequantizing holds a few copies in fp32.
        size = 12 if isinstance(weight, QuantizedWeight) else weight.element_size()
        parts = split_for_gathering(weight.shape[1] * weight.shape[2] * size, rows, flat)
        out = torch.cat(
            [dequantize(weight[some.clamp(min=0)], x.dtype) @ x[:, :, None] for x, some in parts]
        )
        return torch.where(flat[:, None] >= 0, out[:, :, 0], 0).unflatten(0, ids.shape)
    out = rows.new_zeros((rows.shape[0], weight.shape[1]))
    for expert in flat.unique().tolist():
        if expert >= weight.shape[0]:
            raise ValueError(f"ids holds {expert}; expected less than {weight.shape[0]}")
        if expert >= 0:
            routes = (flat == expert).nonzero().squeeze(1)
            out[routes] = product(rows[routes], weight[expert])
    return out.unflatten(0, ids.shape)


def own_ids(ids: Tensor, first_expert: int | None, count: int) -> Tensor:
    """`ids` as a rank with `count` experts from `first_expert` on sees them: the others are -1."""
    if first_expert is None:
        return ids
    ids = ids - first_expert
    return torch.where((ids >= 0) & (ids < count), ids, -1)


def experts_up(x: Tensor, w13: Weight, ids: Tensor, gated: bool = True) -> Tensor:
    both = routed_linear(x[:, None].expand(-1, ids.shape[1], -1), w13, ids)
    return swiglu(both) if gated else both


def experts_down(activated: Tensor, w2: Weight, ids: Tensor, weights: Tensor) -> Tensor:
    return reduce_experts(routed_linear(activated, w2, ids), torch.where(ids >= 0, weights, 0))


def reduce_experts(outputs: Tensor, weights: Tensor, order: str = "serial_float") -> Tensor:
    if order not in ("serial_float", "tree_float", "serial_half", "unrounded"):
        raise ValueError(
            f"order is {order!r}; expected serial_float, tree_float, serial_half or unrounded"
        )
    dtype = outputs.dtype
    if outputs.shape[1] == 0:
        return outputs.sum(dim=1)
    products = widen(outputs) * widen(weights)[..., None]
    if order != "unrounded":
        products = products.to(dtype)
    terms = list((products if order == "serial_half" else widen(products)).unbind(1))
    while order == "tree_float" and len(terms) > 1:
        pairs = [terms[i] + terms[i + 1] for i in range(0, len(terms) - 1, 2)]
        terms = pairs + terms[2 * len(pairs) :]
    return sum(terms[1:], terms[0]).to(dtype)


def fused_moe(
    x: Tensor,
    router: Weight,
    w13: Weight,
    w2: Weight,
    shared: Sequence[Weight],
    top_k: int,
    renormalize: bool,
    *,
    first_expert: int | None = None,
) -> Tensor:
    wide = widen(x)
    logits = F.linear(wide, widen(dequantize(router, wide.dtype)))
    weights, ids = topk_softmax(logits, top_k, renormalize)
    ids = own_ids(ids, first_expert, w2.shape[0])
    out = experts_down(experts_up(x, w13, ids), w2, ids, weights)
    if not shared:
        return out
    gate, shared_w13, shared_w2 = shared
    return out + torch.sigmoid(product(x, gate)) * product(
        swiglu(product(x, shared_w13)), shared_w2
    )


def norm_fused_moe(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    router: Weight,
    w13: Weight,
    w2: Weight,
    shared: Sequence[Weight],
    top_k: int,
    renormalize: bool,
    *,
    first_expert: int | None = None,
    next_norm_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    block = router, w13, w2, shared, top_k, renormalize
    out = fused_moe(normed, *block, first_expert=first_expert)
    if next_norm_weight is None:
        return out, total
    return add_rms_norm(out, total, next_norm_weight, eps)
