"""Copies into and out of a paged KV cache. Between equal dtypes they keep every bit.

A cache of keys or of values is (N, Hkv, block, D) or (N, Hkv, block, D/x, x), with any strides.
"""

from corex_ops import reference
from corex_ops.ops import op_like

write_kv = op_like(reference.write_kv)
gather_kv = op_like(reference.gather_kv)
pack_blocks = op_like(reference.pack_blocks)
scatter_blocks = op_like(reference.scatter_blocks)
