"""What an attention layer does around the attention itself."""

from collections.abc import Sequence

from torch import Tensor

from corex_ops._library import fake, kernels


def qk_norm_rope(
    query: Tensor,
    key: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    sections: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Normalises each head of query (T, Hq, D) and key (T, Hkv, D), and rotates its first R.

    The norms scale by 1 + weight. A row of cos_sin (P, R) holds cosines, then sines. `positions` is
    (T,), or (3, T) for interleaved M-RoPE, with `sections` counting each axis's frequencies.
    """
    return kernels.qk_norm_rope(
        query, key, query_weight, key_weight, eps, positions, cos_sin, sections
    )


@fake("qk_norm_rope")
def _(query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)
