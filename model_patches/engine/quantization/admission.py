"""Lets an engine start on a quantized checkpoint that vLLM would refuse and our layers take."""

from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from model_patches.dispatch.model import is_served
from model_patches.engine import patches
from model_patches.engine.quantization.planning import format_of, tensor_names
from model_patches.quantization.plan import Plan

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig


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
            plan = Plan(
                format_of(model), model.hf_text_config.to_dict(), tensors=tensor_names(model)
            )
            for reason in plan.left().values():
                raise ValueError(f"{refusal} Nor can corex-ops run it: {reason}") from refusal
            from model_patches.engine.quantization.vllm_config import RefusedConfig

            return RefusedConfig(model.quantization, str(refusal))

    patches.QUANTIZATION_CONFIG.install(staticmethod(config_or_refusal))
