"""Which GDN prefills run on tensor cores."""

import torch

from corex_ops.support import has_tensor_cores

_HEAD_SIZE = 128
TUNED_TAPS = 4  # of the convolution, where the op includes it

# A checkpoint lies a multiple of this many tokens into its sequence, as in gdn/sequences.h.
CHECKPOINT_ALIGNMENT = 64


def prefills_on_tensor_cores(device: torch.device, dtype: torch.dtype, *head_sizes: int) -> bool:
    """If not, the portable kernels run, token by token."""
    return all(size == _HEAD_SIZE for size in head_sizes) and has_tensor_cores(device, dtype)
