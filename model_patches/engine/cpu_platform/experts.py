"""Unquantized experts of any size, with their weights left as they were loaded."""

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from corex_ops import reference


class TorchExpertsMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: FusedMoEConfig) -> None:
        # The parent's constructor looks for a CPU kernel, and raises when none fits the shape.
        FusedMoEMethodBase.__init__(self, moe)
        # For an out-of-tree backend the parent neither pads nor repacks.
        self.unquantized_backend = UnquantizedMoeBackend.OOT

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        unsupported = {
            f"the activation {layer.activation}": layer.activation != MoEActivation.SILU,
            "a clamped activation": getattr(layer, "swiglu_limit", None) is not None,
            "biases": self.moe.has_bias,
            "routing weights on their input": layer.apply_router_weight_on_input,
        }
        if found := [feature for feature, used in unsupported.items() if used]:
            raise NotImplementedError(
                f"corex-ops' CPU platform cannot run experts with {' or '.join(found)}"
            )

    def forward_native(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """The routed experts only: vLLM's runner adds the shared one."""
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        activated = reference.experts_up(x, layer.w13_weight, topk_ids)
        return reference.experts_down(activated, layer.w2_weight, topk_ids, topk_weights)
