import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, exact

SECTIONS = st.lists(st.integers(0, 12), min_size=3, max_size=3)


@given(
    st.integers(1, 6),
    st.integers(1, 5),
    SECTIONS,
    st.integers(1, 200),
    st.booleans(),
    DTYPES,
    LAYOUTS,
)
@example(3, 16, [11, 11, 10], 192, True, torch.bfloat16, "padded")
@example(2, 2, [8, 4, 4], 0, False, torch.float16, "dense")
def test_qk_norm_rope(device, tokens, heads, sections, unrotated, has_axes, dtype, layout):
    make, half = Maker(device, dtype, layout), sum(sections)
    size = 2 * half + unrotated
    angles = make(40, half, scale=3, dtype=torch.float32)
    arguments = [
        make(tokens, heads, size),
        make(tokens, 2, size),
        make(size, scale=0.3),
        make(size, scale=0.3),
        1e-6,
        make.ids(40, *([3] if has_axes else []), tokens, dtype=torch.int64),
        torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype),
        sections,
    ]
    expected = reference.qk_norm_rope(*exact(arguments))
    for actual, wanted in zip(corex_ops.qk_norm_rope(*arguments), expected, strict=True):
        assert_close(actual, wanted)
