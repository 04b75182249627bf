"""The parameters of quantized projections and experts, which vLLM's sharded loaders fill."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ModelWeightParameter,
    PackedvLLMParameter,
)
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from corex_ops import QuantizedWeight, pack_int4
from model_patches.blocks.projection import project
from model_patches.quantization.formats import BLOCK, Scheme
from model_patches.quantization.layouts import (
    DUMMY_SCALES,
    SCALES,
    VALUES,
    ZEROS,
    CheckpointError,
    nibbles,
    unpair_rows,
)

_EXPERTS_AT_ONCE = 16
_TWO_EIGHTS = 0x88


def _unloaded(scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
    """As large as they will be once repacked, since a direct reload keeps their storage."""
    *experts, rows, columns = shape
    groups = -(-columns // scheme.group)
    if scheme.format == "fp8":
        blocks = *experts, -(-rows // BLOCK), groups
        return {
            VALUES: torch.empty(shape, dtype=torch.float8_e4m3fn),
            SCALES: torch.empty(blocks, dtype=torch.float32),
        }
    tensors = {
        VALUES: torch.empty((*experts, rows, columns // 8), dtype=torch.int32),
        SCALES: torch.empty((*experts, rows, groups), dtype=dtype),
    }
    if not scheme.symmetric:
        tensors[ZEROS] = torch.empty((*experts, rows // 2, groups), dtype=torch.uint8)
    return tensors


def _register(layer: Module, name: str, parameter: Parameter, scheme: Scheme) -> None:
    vars(layer)["corex_format"] = scheme.format
    if not name.endswith(VALUES):
        value = _TWO_EIGHTS if name.endswith(ZEROS) else DUMMY_SCALES[scheme.format]
        set_weight_attrs(parameter, {"dummy_weight_value": value})
    layer.register_parameter(name, parameter)


def _packed(words: Tensor, scales: Tensor, zeros: Tensor | None) -> list[Tensor | None]:
    if words.dim() == 3 and len(words) > _EXPERTS_AT_ONCE:
        runs = [slice(at, at + _EXPERTS_AT_ONCE) for at in range(0, len(words), _EXPERTS_AT_ONCE)]
        parts = [_packed(words[r], scales[r], None if zeros is None else zeros[r]) for r in runs]
        kinds: list[Any] = list(zip(*parts, strict=True))
        return [None if kind[0] is None else torch.cat(kind) for kind in kinds]
    weight = pack_int4(nibbles(words), scales, None if zeros is None else unpair_rows(zeros))
    return [weight.values, weight.scales, weight.zeros]


class _Matrix:
    """The parameters of a layer that make up one quantized weight."""

    def __init__(self, prefix: str = "") -> None:
        self._names = prefix + VALUES, prefix + SCALES, prefix + ZEROS

    def of(self, layer: Module) -> QuantizedWeight:
        """Made anew on each call, since a reload swaps the parameters for a while."""
        # A module's own look-up of a parameter takes several times as long.
        parameters: Any = layer._parameters
        values, scales, zeros = map(parameters.get, self._names)
        return QuantizedWeight(values, scales, zeros, vars(layer)["corex_format"])

    def finish_loading(self, layer: Module, scheme: Scheme, label: str) -> None:
        values, scales, zeros = (getattr(layer, name, None) for name in self._names)
        assert values is not None and scales is not None
        if not scales.isfinite().all():
            raise CheckpointError(f"{label} has scales that are not finite in {scales.dtype}")
        if scheme.format == "fp8":
            return
        for name, packed in zip(self._names, _packed(values, scales, zeros), strict=True):
            if packed is not None:
                replace_parameter(layer, name, packed)
        values.is_repacked = True


_PROJECTION, _W13, _W2 = _Matrix(), _Matrix("w13_"), _Matrix("w2_")


@register_weight_loader_v2_supported_method
class CorexLinearMethod(LinearMethodBase):
    weight_of = staticmethod(_PROJECTION.of)

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
    ) -> None:
        self.shape = sum(output_partition_sizes), input_size_per_partition
        is_fp8 = self.scheme.format == "fp8"
        if is_fp8:
            layer.weight_block_size = [BLOCK, BLOCK]  # vLLM's loaders count scales by it.
        for name, data in _unloaded(self.scheme, self.shape, params_dtype).items():
            kind = BlockQuantScaleParameter if is_fp8 and name == SCALES else ModelWeightParameter
            if name == ZEROS:
                kind = partial(PackedvLLMParameter, packed_dim=0, packed_factor=2)
            parameter = kind(data=data, input_dim=1, output_dim=0, weight_loader=weight_loader)
            _register(layer, name, parameter, self.scheme)

    def process_weights_after_loading(self, layer: Any) -> None:
        _PROJECTION.finish_loading(layer, self.scheme, layer.prefix)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """For the product under a LoRA adapter, and the drafter's first projection."""
        (out,), _ = project(x, [self.weight_of(layer)], static_weights=True)
        return out if bias is None else out + bias


class CorexExpertsMethod(FusedMoEMethodBase):
    """It only holds the weights: our MoE block never calls vLLM's on them."""

    def __init__(self, scheme: Scheme, moe: Any) -> None:
        super().__init__(moe)
        self.scheme = scheme

    @staticmethod
    def weights_of(layer: Module) -> tuple[QuantizedWeight, QuantizedWeight]:
        return _W13.of(layer), _W2.of(layer)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **_: Any,
    ) -> None:
        width = intermediate_size_per_partition
        for prefix, shape in ("w13_", (2 * width, hidden_size)), ("w2_", (hidden_size, width)):
            for name, data in _unloaded(self.scheme, (num_experts, *shape), params_dtype).items():
                parameter = Parameter(data, requires_grad=False)
                # For "group", vLLM's loader cuts scales among the ranks as it cuts the weights.
                attributes = {"weight_loader": weight_loader, "quant_method": "group"}
                set_weight_attrs(parameter, attributes)
                _register(layer, prefix + name, parameter, self.scheme)

    def process_weights_after_loading(self, layer: Any) -> None:
        _W13.finish_loading(layer, self.scheme, f"a gate_proj or up_proj of {layer.layer_name}")
        _W2.finish_loading(layer, self.scheme, f"a down_proj of {layer.layer_name}")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """With none, vLLM's warm-up leaves this layer alone."""
