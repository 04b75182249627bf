"""GDN queries and keys, for each value head."""

from torch import Tensor

from corex_ops.compat._call import Call
from corex_ops.ops import gdn

__all__ = ["qk_map"]


def qk_map(query: Tensor, key: Tensor, value_heads: int) -> Tensor:
    """fp32 (2, B, Hv, Dk): query · Dk^-1/2 and key, both (B, Hk, Dk), not normalised."""
    with Call("qk_map", heads="value_heads"):
        return gdn.gdn_qk_map(query, key, value_heads)
