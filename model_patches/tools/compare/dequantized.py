"""The plain weights that a quantized checkpoint stands for, which are the truth for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from model_patches.quantization.formats import UnsupportedVariant
from model_patches.quantization.layouts import is_plain
from model_patches.quantization.plan import Plan
from model_patches.quantization.stream import CheckpointStream

_SECTIONS = ("quantization_config", "compression_config")


def drop_quantization(config: Any) -> None:
    for part in config, config.get_text_config():
        for name in _SECTIONS:
            vars(part).pop(name, None)


def _tensors(model: str) -> Iterator[tuple[str, Tensor]]:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(model, allow_patterns="*.safetensors"))
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            yield from ((name, tensors.get_tensor(name)) for name in tensors.keys())  # noqa: SIM118


def dequantized_weights(
    model: str, config: Any, device: torch.device, dtype: str
) -> dict[str, Tensor]:
    """On the host, after the work is done on `device`. Empty unless our kernels take the format."""
    text = config.get_text_config()
    sections = (getattr(part, name, None) for part in (config, text) for name in _SECTIONS)
    if not (section := next(filter(None, sections), None)):
        return {}
    try:
        plan = Plan(section, text.to_dict())
    except UnsupportedVariant:
        return {}  # transformers may have a library for it.
    wanted = torch.float32 if dtype == "auto" else getattr(torch, dtype)
    stream = CheckpointStream(plan, lambda _: None, device, wanted)
    weights = {name: tensor.cpu() for name, tensor in stream(_tensors(model))}
    stream.require_nothing_waits()
    if left := [name for name, t in weights.items() if t.dim() > 1 and not is_plain("weight", t)]:
        raise ValueError(f"cannot dequantize {left[0]}, which is outside the text model's layers")
    return weights
