"""What torch 2.1 lacks. Before 2.4 the ops have no fakes, and torch.compile cannot trace them."""

import torch

HAS_FAKES = hasattr(torch.library, "register_fake") and hasattr(torch, "compiler")


def is_compiling() -> bool:
    return HAS_FAKES and torch.compiler.is_compiling()
