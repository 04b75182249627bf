"""Lets an engine start on a checkpoint that vLLM refuses and our kernels take."""

from collections.abc import Iterable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from model_patches.dispatch.model import is_served
from model_patches.engine import patches
from model_patches.quantization.formats import UnsupportedVariant, read_format
from model_patches.quantization.plan import Plan

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, ParallelConfig

# What vLLM calls the methods when the user has not asked for other kernels.
_METHODS = ("fp8", "gptq", "auto_gptq", "awq", "auto_awq", "compressed-tensors")


def expert_slices(parallel: "ParallelConfig") -> int:
    """Into how many slices the ranks cut each routed expert."""
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    return 1 if parallel.enable_expert_parallel else ranks


def _section_of(model: "ModelConfig") -> dict[str, Any]:
    section = model.model_arch_config.quantization_config
    if section is None or model.quantization_config is not None:
        raise UnsupportedVariant(f"vLLM quantizes the weights at load ({model.quantization})")
    read_format(section)
    if model.quantization not in _METHODS:
        raise UnsupportedVariant(f"--quantization {model.quantization} chose vLLM's kernels")
    return section


def plan_of(model: "ModelConfig", parallel: "ParallelConfig", tensors: Iterable[str] = ()) -> Plan:
    """Raises `UnsupportedVariant` if our layers cannot run this engine's weights."""
    text, ranks = model.hf_text_config.to_dict(), parallel.tensor_parallel_size
    return Plan(_section_of(model), text, ranks, expert_slices(parallel), tensors)


@cache
def install() -> None:
    stock_config = patches.QUANTIZATION_CONFIG.current()

    @wraps(stock_config)
    def config_or_refusal(model: "ModelConfig", load: "LoadConfig") -> Any:
        try:
            return stock_config(model, load)
        except ValueError as refusal:
            if not is_served(model.architecture):
                raise
            try:
                _section_of(model)
            except UnsupportedVariant as reason:
                raise ValueError(f"{refusal} Nor can corex-ops run it: {reason}") from refusal
            from model_patches.engine.quantization.vllm_config import RefusedConfig

            return RefusedConfig(model.quantization, str(refusal))

    patches.QUANTIZATION_CONFIG.install(staticmethod(config_or_refusal))
