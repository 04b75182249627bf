"""The GDN gates."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import gdn

__all__ = ["beta_decay"]


def beta_decay(beta_input: Tensor, decay_input: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """fp32 (2, B, Hv): beta, rounded to beta_input's dtype, and the decay factor exp(g)."""
    with Call("beta_decay", b="beta_input", a="decay_input"):
        return gdn.gdn_gates(beta_input, decay_input, a_log, dt_bias, round_beta=True)
