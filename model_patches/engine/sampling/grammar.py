"""What the runner hands to our sampler of a step's grammars."""

from typing import NamedTuple

from torch import Tensor


class Grammar(NamedTuple):
    """Masks on the device, in place of those that the runner would write into the logits."""

    bitmask: Tensor  # (M, ceil(V / 32)), int32, with a bit set for each token that may follow
    rows: Tensor  # for each row of logits its row there, or -1. It may be longer than the batch
