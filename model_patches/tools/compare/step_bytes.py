"""The bytes that a decode step must move, which set its floor."""

from math import prod
from typing import Any

import torch


def weight_bytes(model: torch.nn.Module, share_of_experts: float) -> float:
    """Each weight of the text model once, but for the embeddings and the experts not in use."""
    total = 0.0
    # A tied LM head must count, though it is the embedding's parameter.
    for name, weight in model.named_parameters(remove_duplicate=False):
        if ".experts." in name:
            # vLLM also lists the router and the shared expert there, which are no stacks.
            total += weight.nbytes * share_of_experts if weight.dim() == 3 else 0
        elif "visual." not in name and "embed_tokens." not in name:
            total += weight.nbytes
    return total


def cache_bytes(model: Any, config: Any, keys: int) -> int:
    """For one sequence: its states, keys and values read, and its convolutions' inputs written."""
    conv_shape = model.get_mamba_state_shape_from_config(config)[0]
    conv, recurrent = model.get_mamba_state_dtype_from_config(config)[:2]
    text = config.model_config.hf_text_config
    values = text.linear_num_value_heads * text.linear_value_head_dim * text.linear_key_head_dim
    state = 2 * prod(conv_shape) * conv.itemsize + values * recurrent.itemsize
    size = 1 if "fp8" in config.cache_config.cache_dtype else config.model_config.dtype.itemsize
    head_row = text.num_key_value_heads * text.head_dim * size
    layers = text.layer_types[: text.num_hidden_layers]
    return sum(state if kind == "linear_attention" else 2 * keys * head_row for kind in layers)
