"""RMS norms."""

import torch
from torch import Tensor

from corex_ops import reference
from corex_ops.ops import op_like


def _pair(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape, dtype=dtype)


def _scaled(
    x: Tensor, _: Tensor, weight: Tensor, offset: float = 0, gate: Tensor | None = None
) -> Tensor:
    return (weight if gate is None else gate).new_empty(x.shape)


add_rms_norm = op_like(reference.add_rms_norm, lambda x, *_: _pair(x, x.dtype))
gated_rms_norm = op_like(reference.gated_rms_norm, lambda x, gate, *_: gate.new_empty(gate.shape))
rms_norm_into = op_like(reference.rms_norm_into)
widen_and_square = op_like(reference.widen_and_square, lambda x: _pair(x, torch.float32))
apply_inverse_rms = op_like(reference.apply_inverse_rms, _scaled)
