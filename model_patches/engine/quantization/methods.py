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

from corex_ops import QuantizedWeight, pack_int4, pack_nvfp4
from model_patches.blocks.projection import project
from model_patches.quantization.formats import BLOCK, Scheme
from model_patches.quantization.layouts import (
    DUMMY_SCALES,
    ROW_SCALE_BYTES,
    nibbles,
    part_scales,
    unpair_rows,
)
from model_patches.quantization.stored import SCALES, VALUE_DTYPES, VALUES, ZEROS, CheckpointError
from model_patches.quantization.stream import Held

_PACKED_AT_ONCE = 1 << 25  # bytes
_TWO_EIGHTS = 0x88
_DUMMY_BYTE = 0x39  # As e4m3 it is about 1, and as float32 about NVFP4's dummy scale.
# The parameters of a layer that make up one quantized weight.
_PROJECTION, _W13, _W2 = ((p + VALUES, p + SCALES, p + ZEROS) for p in ("", "w13_", "w2_"))


def _unloaded(scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
    """As large as they will be once repacked, since a direct reload keeps their storage."""
    *experts, rows, columns = shape
    groups = -(-columns // scheme.group)
    if scheme.format == "fp8":
        blocks = -(-rows // scheme.group), -(-columns // BLOCK)
        length, scales, dtype = columns, (rows, 1) if scheme.scales_rows else blocks, torch.float32
    elif scheme.format == "nvfp4":
        length, scales, dtype = columns // 2, (rows, groups + ROW_SCALE_BYTES), torch.uint8
    else:
        length, scales = columns // 8, (rows, groups)
    tensors = {
        VALUES: torch.empty((*experts, rows, length), dtype=VALUE_DTYPES[scheme.format]),
        SCALES: torch.empty((*experts, *scales), dtype=dtype),
    }
    if not scheme.symmetric:
        tensors[ZEROS] = torch.empty((*experts, rows // 2, groups), dtype=torch.uint8)
    return tensors


def _register(layer: Module, name: str, parameter: Parameter, scheme: Scheme) -> None:
    vars(layer)["corex_format"] = scheme.format
    if not name.endswith(VALUES):
        scale = _DUMMY_BYTE if scheme.format == "nvfp4" else DUMMY_SCALES[scheme.format]
        value = _TWO_EIGHTS if name.endswith(ZEROS) else scale
        set_weight_attrs(parameter, {"dummy_weight_value": value})
    layer.register_parameter(name, parameter)


def _packed(loaded: QuantizedWeight, run: slice) -> list[Tensor | None]:
    values, scales, zeros = loaded.values[run], loaded.scales[run], loaded.zeros
    if loaded.format == "nvfp4":
        weight = pack_nvfp4(values, *part_scales(scales))
    else:
        weight = pack_int4(
            nibbles(values), scales, None if zeros is None else unpair_rows(zeros[run])
        )
    return [weight.values, weight.scales, weight.zeros]


def _packed_in_runs(loaded: QuantizedWeight) -> list[Tensor | None]:
    """Packing takes several times the memory. NVFP4 can also be cut after every fourth row."""
    count, is_stack = len(loaded.values), loaded.values.dim() == 3
    step = max(_PACKED_AT_ONCE // loaded.values[0].nbytes, 1)
    if not is_stack:
        step = step * 4 if loaded.format == "nvfp4" else count
    parts = [_packed(loaded, slice(at, at + step)) for at in range(0, count, step)]
    kinds: list[Any] = list(zip(*parts, strict=True))
    return [None if kind[0] is None else torch.cat(kind) for kind in kinds]


def _weight_of(layer: Module, names: tuple[str, ...] = _PROJECTION) -> QuantizedWeight:
    """Made anew on each call, since a reload swaps the parameters for a while."""
    # A module's own look-up of a parameter takes several times as long.
    parameters: Any = layer._parameters
    values, scales, zeros = map(parameters.get, names)
    return QuantizedWeight(values, scales, zeros, vars(layer)["corex_format"])


def _finish_loading(layer: Module, names: tuple[str, ...], label: str) -> None:
    weight = _weight_of(layer, names)
    if not weight.scales.isfinite().all():
        raise CheckpointError(f"{label} has scales that are not finite in {weight.scales.dtype}")
    if weight.format == "fp8":
        return
    for name, part in zip(names, _packed_in_runs(weight), strict=True):
        if part is not None:
            replace_parameter(layer, name, part)
    vars(weight.values)["is_repacked"] = True


@register_weight_loader_v2_supported_method
class CorexLinearMethod(LinearMethodBase):
    weight_of = staticmethod(_weight_of)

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
        self.held = Held(self.scheme, input_size // input_size_per_partition)
        if has_blocks := self.scheme.layout == "fp8":
            # vLLM's loaders count scales by it.
            layer.weight_block_size = [self.scheme.group, BLOCK]
        for name, data in _unloaded(self.scheme, self.shape, params_dtype).items():
            kind = (
                BlockQuantScaleParameter if has_blocks and name == SCALES else ModelWeightParameter
            )
            if name == ZEROS:
                kind = partial(PackedvLLMParameter, packed_dim=0, packed_factor=2)
            parameter = kind(data=data, input_dim=1, output_dim=0, weight_loader=weight_loader)
            _register(layer, name, parameter, self.scheme)

    def process_weights_after_loading(self, layer: Any) -> None:
        _finish_loading(layer, _PROJECTION, layer.prefix)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """For vLLM's modules: a LoRA wrapper, a drafter, or a block that is left to it."""
        (out,), _ = project(x.flatten(0, -2), [self.weight_of(layer)], static_weights=True)
        out = out.unflatten(0, x.shape[:-1])
        return out if bias is None else out + bias


class CorexExpertsMethod(FusedMoEMethodBase):
    """It only holds the weights: our MoE block never calls vLLM's on them."""

    def __init__(self, scheme: Scheme, moe: Any) -> None:
        super().__init__(moe)
        self.scheme, self.held = scheme, Held(scheme, moe.tp_size)

    @staticmethod
    def weights_of(layer: Module) -> tuple[QuantizedWeight, QuantizedWeight]:
        return _weight_of(layer, _W13), _weight_of(layer, _W2)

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
        _finish_loading(layer, _W13, f"a gate_proj or up_proj of {layer.layer_name}")
        _finish_loading(layer, _W2, f"a down_proj of {layer.layer_name}")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """With none, vLLM's warm-up leaves this layer alone."""
