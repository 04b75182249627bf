"""Random quantized weights, each with the float64 weight that it stands for."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from corex_ops import QuantizedWeight, pack_int4, pack_nvfp4


class Format(NamedTuple):
    name: str
    group: int = 128  # columns; in FP8, rows
    has_zeros: bool = False


PLAIN, FP8, INT4 = Format("plain"), Format("fp8"), Format("int4")
INT4_FORMATS = [Format("int4", group, zeros) for group in (32, 64, 128) for zeros in (False, True)]
NVFP4, FP8_ROWS, FP8_LOW = Format("nvfp4", 64), Format("fp8", 1), Format("fp8", 32)
FORMATS = st.sampled_from([FP8, FP8_ROWS, NVFP4]) | st.sampled_from(INT4_FORMATS)
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


class Pair(NamedTuple):
    given: object
    exact: object


def _scales(make, shape, size):
    """They differ from group to group by up to four times, and a few are negative."""
    spread = torch.rand(shape, generator=make.generator, device=make.device)
    return size * 4 ** (spread - 1) * torch.where(spread * 97 % 1 < 0.1, -1, 1)


def from_fp8(values, scales, block=(128, 128)):
    rows, columns = values.shape[-2:]
    each = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
        ..., :rows, :columns
    ]
    return Pair(QuantizedWeight(values, scales), values.float().double() * each)


def from_nvfp4(codes, scales, row_scales):
    """`codes` has one to a byte, and `scales` the bytes of e4m3 numbers."""
    scales = scales.byte().view(torch.float8_e4m3fn)
    blocks = scales.float().double() * row_scales[..., None]
    exact = E2M1.to(codes.device)[codes.long()] * blocks.repeat_interleave(16, -1)
    pairs = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    return Pair(pack_nvfp4(pairs, scales, row_scales), exact)


def weight(make, form, *shape):
    *outer, rows, columns = shape
    if form == PLAIN:
        plain = make.matrix(*shape)
        return Pair(plain, plain.double())
    if form.name == "nvfp4":
        scales = make.ids(127, *outer, rows, columns // 16, low=103)  # 60 to 448
        row_scales = _scales(make, (*outer, rows), columns**-0.5 / 600)
        return from_nvfp4(make.ids(16, *shape), scales, row_scales)
    if form.name == "fp8":
        values = make(*shape, scale=90, dtype=torch.float32).contiguous().clamp(-448, 448)
        block = form.group, columns if form == FP8_ROWS else 128
        blocks = *outer, -(-rows // block[0]), -(-columns // block[1])
        return from_fp8(
            values.to(torch.float8_e4m3fn), _scales(make, blocks, columns**-0.5 / 90), block
        )
    groups = *outer, rows, columns // form.group
    codes = make.ids(16, *shape).byte()
    zeros = make.ids(16, *groups).byte() if form.has_zeros else None
    scales = _scales(make, groups, columns**-0.5 / 8).to(make.dtype)
    offsets = 8 if zeros is None else zeros.repeat_interleave(form.group, -1)
    exact = (codes.double() - offsets) * scales.repeat_interleave(form.group, -1)
    return Pair(pack_int4(codes, scales, zeros), exact)


def several(pairs):
    return Pair([pair.given for pair in pairs], [pair.exact for pair in pairs])


def moe_weights(make, form, hidden, width, experts, shared_width, shared_form=None):
    """The router, w13, w2 and the shared expert's list."""
    shared_form = shared_form or form
    shared = [
        (PLAIN, 1, hidden),
        (shared_form, 2 * shared_width, hidden),
        (shared_form, hidden, shared_width),
    ]
    return several(
        [
            weight(make, PLAIN, experts, hidden),
            weight(make, form, experts, 2 * width, hidden),
            weight(make, form, experts, hidden, width),
            several([weight(make, *sizes) for sizes in shared if shared_width]),
        ]
    )


def row_length(form, size):
    """The shortest row of at least `size` that the format can have."""
    return -(-size // form.group) * form.group if form.name in ("int4", "nvfp4") else size
