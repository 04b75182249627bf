"""Keeps the weights of linear, convolution and LM head layers as they were loaded."""

import torch
import torch.nn.functional as F

from model_patches.engine import patches


def _keep_weight(layer: torch.nn.Module, remove_weight: bool) -> None:
    layer.cpu_linear = F.linear  # type: ignore[assignment]


def use_plain_linear() -> None:
    patches.CPU_LINEAR.install(_keep_weight)
    patches.CPU_LM_HEAD.install(_keep_weight)
