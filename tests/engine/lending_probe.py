"""An engine without a GPU in which vLLM has methods of its own for FP8 rows, as it has on a GPU."""

from collections import Counter

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from corex_ops import reference
from model_patches.engine.cpu_platform import limits
from model_patches.engine.quantization.methods import CorexExpertsMethod, CorexLinearMethod
from model_patches.quantization.formats import Scheme
from tests.engine.probe import Probe

ROWS, CALLS = Scheme("fp8_rows"), Counter()


@register_weight_loader_v2_supported_method
class LentLinearMethod(CorexLinearMethod):
    def apply(self, layer, x, bias=None):
        CALLS[layer.prefix] += 1
        return reference.linear(x, [self.weight_of(layer)])


class LentExpertsMethod(FusedMoEMethodBase):
    scheme, create_weights = ROWS, CorexExpertsMethod.create_weights

    def get_fused_moe_quant_config(self, layer):
        return None

    def apply(self, layer, x, topk_weights, topk_ids, *_, **__):
        CALLS[layer.layer_name] += 1
        w13, w2 = CorexExpertsMethod.weights_of(layer)
        activated = reference.experts_up(x, w13, topk_ids)
        return reference.experts_down(activated, w2, topk_ids, topk_weights)


def _method(_, layer, prefix):
    if isinstance(layer, RoutedExperts):
        return LentExpertsMethod(layer.moe_config)
    return LentLinearMethod(ROWS) if isinstance(layer, LinearBase | ParallelLMHead) else None


def _called(_):
    return sorted(CALLS)


compressed_tensors.CompressedTensorsConfig.get_quant_method = _method
compressed_tensors.CompressedTensorsConfig.get_supported_act_dtypes = lambda _: [torch.float32]
limits._why_not_our_kernels = lambda _: ""


class LendingProbe(Probe):
    def lent(self):
        """The modules that those methods have run."""
        return self.llm.apply_model(_called)[0]
