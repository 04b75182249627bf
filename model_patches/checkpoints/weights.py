"""Random weights under which a fault in any layer shows in the logits.

transformers' own initialisation hides faults: its norm weights are all zero or one, its GDN
state decays within a token or two, and its logits are nearly uniform.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

# A matrix keeps the scale of its input, times this gain.
_GAINS = {
    "lm_head.weight": 2.5,  # Logits far from uniform.
    # What a layer adds stays below the residual, so rounding errors do not snowball.
    "o_proj.weight": 0.7,
    "out_proj.weight": 0.7,
}


def parameter_shapes(folder: Path) -> dict[str, torch.Size]:
    """The parameters of transformers' model for the `config.json` in `folder`."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if config.tie_word_embeddings:
        shapes.pop("lm_head.weight", None)
    return shapes


def draw(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Random fp32 values for the parameter called `name`, on the generator's device."""
    values = torch.empty(shape, dtype=torch.float32, device=generator.device)
    if name.endswith("A_log"):
        # With dt_bias below, heads remember for between about ten and a thousand tokens.
        return values.uniform_(math.log(0.002), math.log(0.2), generator=generator)
    if name.endswith("dt_bias"):
        return values.uniform_(-1.5, 0.5, generator=generator)
    if name.endswith(".bias"):
        return values.normal_(0.0, 0.1, generator=generator)
    if len(shape) == 1:
        # The text model's norms scale by 1 + w; GDN's gated norm and the vision tower's by w.
        scales_by_weight = "linear_attn.norm" in name or "visual." in name
        return values.normal_(float(scales_by_weight), 0.2, generator=generator)
    if name.endswith(("embed_tokens.weight", "pos_embed.weight")):
        return values.normal_(0.0, 1.0, generator=generator)
    fan_in = shape[-1] if ".experts." in name else math.prod(shape[1:])
    gain = next((gain for suffix, gain in _GAINS.items() if name.endswith(suffix)), 1.0)
    return values.normal_(0.0, gain / math.sqrt(fan_in), generator=generator)


def split_experts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Turn a stack of experts into one matrix an expert and projection; pass the rest through."""
    prefix, _, leaf = name.rpartition(".")
    if not prefix.endswith(".experts"):
        yield name, tensor
        return
    projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    for expert, matrix in enumerate(tensor):
        for projection, rows in zip(projections, matrix.chunk(len(projections)), strict=True):
            yield f"{prefix}.{expert}.{projection}.weight", rows
