"""Dummy quantized weights that are as small as plain ones.

vLLM's own drown the embeddings, so that all tokens choose the same few experts.
"""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from model_patches.quantization.layouts import DUMMY_SCALES

_FP8 = torch.float8_e4m3fn


def _tame(parameters: dict[str, torch.Tensor]) -> None:
    """Those of one module, in a checkpoint's layout. Ours state their own dummy values."""
    in_fp8 = {"scale" in name for name, p in parameters.items() if p.dtype == _FP8}
    form = "nvfp4" if True in in_fp8 else "fp8" if in_fp8 else "int4"
    for name, parameter in parameters.items():
        if hasattr(parameter, "dummy_weight_value"):
            continue
        if name.endswith(("weight", "weight_packed")) and not parameter.is_floating_point():
            parameter.random_(torch.iinfo(parameter.dtype).min, None)  # vLLM leaves it empty.
        elif "input" in name or ("scale" in name and parameter.dtype == _FP8):
            parameter.fill_(1)
        elif name.endswith("scales") or "weight_scale" in name:
            parameter.fill_(DUMMY_SCALES[form])


@register_model_loader("dummy")
class _TameLoader(DummyModelLoader):
    """It acts before any kernel lays the weights out, and so does the same to both sides."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        for module in model.modules() if model_config.quantization else ():
            _tame(dict(module.named_parameters(recurse=False)))


class InEachWorker:
    """Naming this as the workers' extension has them import the module before they load."""
