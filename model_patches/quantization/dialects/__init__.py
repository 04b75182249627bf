"""Reads a `quantization_config`: which modules it covers, and whether our kernels take each.

This is the one rule for the engine, the CPU platform and `doctor`.
"""

import re
from collections.abc import Callable
from typing import Any

from model_patches.quantization.dialects.auto_round import AutoRound
from model_patches.quantization.dialects.awq import Awq
from model_patches.quantization.dialects.compressed_tensors import CompressedTensors
from model_patches.quantization.dialects.fp8 import Fp8, Fp8AtLoad
from model_patches.quantization.dialects.gptq import Gptq
from model_patches.quantization.dialects.modelopt import ModelOpt, algorithm_of
from model_patches.quantization.dialects.schemes import Lacked
from model_patches.quantization.formats import Format, Unread

FP8_AT_LOAD = {"quant_method": "fp8 at load"}  # stands for `--quantization fp8`
MODELOPT_FILE = "hf_quant_config.json"
_READERS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "fp8": Fp8,
    FP8_AT_LOAD["quant_method"]: Fp8AtLoad,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
}


def method_of(section: Any) -> str:
    if not isinstance(section, dict):
        return str(section)
    method = str(section.get("quant_method") or "")
    # vLLM adds the algorithm to ModelOpt's name, and ModelOpt's own file gives none.
    if method.startswith("modelopt") or (not method and "quantization" in section):
        return "modelopt"
    return method or str(section.get("quant_algo") or "unnamed method")


def completed(section: Any, read_file: Callable[[str], Any]) -> Any:
    """Older releases of ModelOpt keep all of the section, or its layers, in a file of their own."""
    if section is not None:
        is_mixed = method_of(section) == "modelopt" and algorithm_of(section) == "MIXED_PRECISION"
        if not is_mixed or "quantized_layers" in section:
            return section
    return read_file(MODELOPT_FILE) or section


def read_format(section: Any) -> Format:
    method = method_of(section)
    reader = _READERS.get(method.lower().replace("_", "-")) if isinstance(section, dict) else None
    if reader is None:
        return Unread(f"our kernels lack the quantization method {method}")
    try:
        return reader(section)
    except Lacked as variant:
        return Unread(f"our kernels lack {method} with {variant}")
    except (AttributeError, KeyError, TypeError, re.error) as error:
        return Unread(f"the {method} quantization_config has {error!r}")
