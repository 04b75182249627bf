"""Routed experts, one at a time."""

import torch
import torch.nn.functional as F


def experts_by_loop(
    x: torch.Tensor, w13: torch.Tensor, w2: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Each token's weighted sum of its experts' SwiGLU outputs.

    x: (T, H). w13: (E, 2I, H), gate rows then up rows. w2: (E, H, I). ids, weights: (T, K).
    Returns (T, H) in x's dtype, summed in fp32 in order of expert id.

    A negative id marks padding or another rank's expert: it adds nothing, whatever its weight.
    The ids are read on the host, so this cannot run under CUDA graph capture.
    """
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in ids.unique().tolist():
        if expert < 0:
            continue
        if expert >= len(w13):
            raise ValueError(f"ids holds {expert}, but there are only {len(w13)} experts")
        chosen = ids == expert
        tokens = chosen.any(dim=1).nonzero().squeeze(1)
        # A token that names an expert twice gets one row, so no two sums race on a GPU.
        share = torch.where(chosen, weights.float(), 0.0).sum(dim=1, keepdim=True)[tokens]
        gate, up = F.linear(x[tokens], w13[expert]).chunk(2, dim=-1)
        total[tokens] += share * F.linear(F.silu(gate) * up, w2[expert])
    return total.to(x.dtype)
