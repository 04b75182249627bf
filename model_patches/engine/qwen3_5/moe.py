"""The MoE half of a decoder layer, over the ranks that vLLM has split its experts among."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from corex_ops import QuantizedWeight
from model_patches import blocks, paths
from model_patches.blocks.moe import shared_expert
from model_patches.blocks.projection import normalize
from model_patches.dispatch import table
from model_patches.engine.quantization.methods import CorexExpertsMethod
from model_patches.engine.qwen3_5 import ranks
from model_patches.engine.qwen3_5.adapters import is_adapted, unwrapped, weight_of
from model_patches.engine.qwen3_5.ranks import AfterNorm
from model_patches.engine.rules import why_plain_experts_stay_stock
from model_patches.sites import first_expert_of_rank


class MoeHalf:
    """Gives the whole output, summed over the ranks."""

    def __init__(self, block: Any, config: VllmConfig) -> None:
        text, parallel = config.model_config.hf_text_config, config.parallel_config
        self._block = block
        self._top_k = text.num_experts_per_tok
        self._ranks = ranks.Ranks(parallel)
        self._most_direct: int | None = None
        self._shares_tokens = parallel.data_parallel_size > 1
        method = block.experts.routed_experts.quant_method
        self._experts_are_quantized = isinstance(method, CorexExpertsMethod)
        is_plain = isinstance(method, UnquantizedFusedMoEMethod)
        self._has_our_experts = self._experts_are_quantized or (
            is_plain and not why_plain_experts_stay_stock(config)
        )
        self._first_expert = None
        if parallel.enable_expert_parallel:
            group = get_ep_group()
            rank = group.rank_in_group, group.world_size
            self._first_expert = first_expert_of_rank(text.num_experts, *rank)

    def __call__(
        self,
        x: Tensor,
        norm: blocks.InputNorm,
        upcoming: Tensor | QuantizedWeight | None,
        next_norm: Any,
    ) -> tuple[Tensor, Tensor | AfterNorm]:
        if not self._has_our_experts or is_adapted(self._block.experts):
            paths.count("MoE block", table.ENGINE.name)
            x, residual = normalize(x, norm)
            return self._block(x), residual
        if self._shares_tokens:
            x, residual = normalize(x, norm)
            return self._with_other_ranks_tokens(x), residual
        weights = self.weights()
        block = partial(
            blocks.moe_block,
            x,
            weights,
            norm,
            engine=self._block if x.is_cuda and not self._experts_are_quantized else None,
            static_weights=True,
            upcoming=upcoming,
            padding=get_moe_padding_mask(len(x)),
        )
        if self._ranks.count > 1:
            if not self._ranks.fuses(x, next_norm):
                return block(sum_ranks=ranks.summed)
            block = partial(block, sum_and_norm=partial(ranks.summed_and_normed, norm=next_norm))
        else:
            if self._most_direct is None:
                self._most_direct = weights.site(x, False).switches.most_direct
            # For fewer tokens the next projection takes the norm, also with no launch.
            if next_norm is None or len(x) <= self._most_direct:
                return block()
        normed, stream = block(next_norm_weight=next_norm.weight)
        return normed, AfterNorm(stream)

    def weights(self) -> blocks.MoeWeights:
        block = self._block
        experts, shared = unwrapped(block.experts).routed_experts, block.shared_expert
        w13, w2 = (
            CorexExpertsMethod.weights_of(experts)
            if self._experts_are_quantized
            else (experts.w13_weight, experts.w2_weight)
        )
        projections = block.shared_expert_gate, shared.gate_up_proj, shared.down_proj
        return blocks.MoeWeights(
            weight_of(block.gate),
            w13,
            w2,
            self._top_k,
            tuple(map(weight_of, projections)),
            first_expert=self._first_expert,
        )

    def _with_other_ranks_tokens(self, x: Tensor) -> Tensor:
        """Data-parallel ranks split the routed experts, and each has its own shared one."""
        weights = self.weights()
        counts = get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()
        everyones = ranks.everyones_tokens(x, counts)
        part, _ = blocks.moe_block(everyones, weights._replace(shared=()), static_weights=True)
        routed, shared = ranks.own_sums(part, counts), shared_expert(x, weights.shared)
        if self._block.is_sequence_parallel:  # Then vLLM does not split the shared expert.
            return ranks.summed(routed) + shared
        return ranks.summed(routed + shared)
