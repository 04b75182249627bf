"""The torch paths that loop over experts, sequences or chunks.

torch.compile would unroll each loop, and trace again whenever its length changed. So while it
traces, each of these is one op, whose Python runs when the graph does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corex_ops import reference
from corex_ops._old_torch import HAS_FAKES
from corex_ops.formats import QuantizedWeight, Weight, parts_of
from corex_ops.reference.linear import swiglu
from corex_ops.reference.moe import routed_linear


def _opaque(
    function: Callable[..., Tensor], fake: Callable[..., Tensor], *mutated: str
) -> Callable[..., Tensor]:
    if not HAS_FAKES:
        return function
    name = function.__name__.lstrip("_")
    op = torch.library.custom_op(f"corex_torch::{name}", function, mutates_args=mutated)
    op.register_fake(fake)

    def call(*arguments: Any) -> Tensor:
        return op(*arguments) if torch.compiler.is_compiling() else function(*arguments)

    return call


def _routed_linear(
    inputs: Tensor,
    ids: Tensor,
    values: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    form: str,
) -> Tensor:
    weight = values if scales is None else QuantizedWeight(values, scales, zeros, form)
    return routed_linear(inputs, weight, ids)


def each_expert(x: Tensor, w13: Weight, w2: Weight, ids: Tensor) -> Tensor:
    both = _routed(x[:, None].expand(-1, ids.shape[1], -1), ids, *parts_of(w13))
    return _routed(swiglu(both), ids, *parts_of(w2))


def _fake_delta_rule(
    qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor, *_: object
) -> Tensor:
    wide = torch.promote_types(qkv.dtype, torch.float32)
    return qkv.new_empty((*b.shape, state.shape[2]), dtype=wide)


_routed = _opaque(_routed_linear, lambda x, ids, w, *_: x.new_empty((*ids.shape, w.shape[1])))
gdn_conv = _opaque(reference.gdn_conv, lambda x, *_: x.new_empty(x.shape), "state")
gdn_delta_rule = _opaque(reference.gdn_delta_rule, _fake_delta_rule, "state")
