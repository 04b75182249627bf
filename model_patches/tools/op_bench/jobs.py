"""The jobs of the sweep: a layer's parts with weights, each with the norm that comes before it."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corex_ops import planner
from model_patches import blocks
from model_patches.blocks.projection import project
from model_patches.shapes import weight_shapes
from model_patches.tools.op_bench.inputs import Inputs

Layer = Callable[[Tensor, Tensor], object]  # takes the tokens and the residual stream

EPS = 1e-6
MOST_TOKENS = 8192
_USUAL_TOKENS = 1, 2, 3, 4, 8, 16, 17, 32, 64, 65, 128, 256, 333, 512, 1024, 2048, 2049, 4096
_TOKENS_FOR_A_READ = 128  # Their products take as long as reading the weights.
_LONG_BYTES = 512 << 20
_MODULES = {
    "gdn_in": ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"),
    "qkv": ("self_attn.qkv_proj",),
    "out": ("linear_attn.out_proj",),  # Attention's has the same shape in every published size.
    "mlp": ("mlp.gate_up_proj", "mlp.down_proj"),
    "moe": (
        *(f"mlp.experts.routed_experts.{stack}" for stack in ("w13", "w2")),
        *("mlp.gate", "mlp.shared_expert_gate"),
        *(f"mlp.shared_expert.{part}_proj" for part in ("gate_up", "down")),
    ),
}


class Job(NamedTuple):
    model: str
    weights: str
    ranks: int
    job: str
    config: dict[str, Any]

    def matrices(self) -> dict[str, planner.Matrix]:
        """On one rank. As published, gates are plain, and so is a shared expert beside 4 bits."""
        shapes, found = weight_shapes(self.config, self.ranks), {}
        form = self.weights.removesuffix("_rows")
        for module in _MODULES[self.job]:
            name = module + ("_weight" if "routed" in module else ".weight")
            is_plain = module.endswith(("gate", "_ba"))
            is_plain |= "shared" in module and self.weights == "int4"
            found[name] = planner.Matrix(shapes[name], "plain" if is_plain else form)
        return found

    def weight_bytes(self, dtype: torch.dtype) -> float:
        sizes = {"plain": dtype.itemsize, "fp8": 1, "int4": 0.5, "nvfp4": 0.5625}
        return sum(prod(each.shape) * sizes[each.format] for each in self.matrices().values())

    def is_long(self, tokens: int, dtype: torch.dtype) -> bool:
        """Whether a call takes so long that a graph's own start is lost in it."""
        share = (
            self.config["num_experts_per_tok"] / self.config["num_experts"]
            if self.job == "moe"
            else 1
        )
        reads = max(min(tokens * share, 1), tokens * share / _TOKENS_FOR_A_READ)
        return reads * self.weight_bytes(dtype) > _LONG_BYTES

    def token_counts(self, device: torch.device, dtype: torch.dtype) -> list[int]:
        """The usual ones, and both sides of each switch point."""
        plan, matrices = partial(planner.switches, device, dtype), list(self.matrices().values())
        if self.job == "mlp":
            plans = [plan(matrices[:1], gated=True), plan(matrices[1:])]
        else:
            plans = [
                plan(matrices, top_k=self.config["num_experts_per_tok"] if self.job == "moe" else 0)
            ]
        counts = {*_USUAL_TOKENS, MOST_TOKENS}
        for name, count in (point for each in plans for point in each._asdict().items()):
            if isinstance(count, int):
                counts |= {count, count - 1 if name.startswith("fewest") else count + 1}
        return sorted(count for count in counts if 1 <= count <= MOST_TOKENS)


def our_layer(job: Job, inputs: Inputs, router: Tensor | None) -> Layer:
    """With new weights. It calls the blocks as the engine does."""
    weights = [
        inputs.weight(name) if matrix.format == "plain" else inputs.projection(name)
        for name, matrix in job.matrices().items()
    ]
    if job.job == "out":
        return lambda x, _: project(x, weights, static_weights=True)
    block: Callable[..., object] = project
    held: object = weights
    if job.job == "mlp":
        block, held = blocks.mlp_block, blocks.MlpWeights(*weights)
    elif router is not None:
        w13, w2, _, *shared = weights
        block = blocks.moe_block
        held = blocks.MoeWeights(router.clone(), w13, w2, inputs.top_k, tuple(shared))
    scale = inputs.random(inputs.hidden).zero_()
    return lambda x, residual: block(
        x, held, blocks.InputNorm(residual, scale, EPS), static_weights=True
    )
