import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits, exact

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
@example(129, 2, [11, 11, 10], 192, True, torch.bfloat16, "padded")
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


@given(st.integers(129, 300), SECTIONS, st.integers(1, 200), DTYPES, LAYOUTS)
@example(300, [11, 11, 10], 192, torch.bfloat16, "dense")
@example(300, [11, 11, 10], 192, torch.float32, "dense")
def test_a_prompt_gets_a_decode_steps_bits(device, tokens, sections, unrotated, dtype, layout):
    make, size = Maker(device, dtype, layout), 2 * sum(sections) + unrotated
    query, key, weights = make(tokens, 3, size), make(tokens, 2, size), make(2, size, scale=0.3)
    positions, cos_sin = make.ids(40, 3, tokens), make(40, 2 * sum(sections))

    def run(part):
        rest = *weights, 1e-6, positions[:, part], cos_sin, sections
        return torch.cat(corex_ops.qk_norm_rope(query[part], key[part], *rest), dim=1)

    steps = [run(slice(first, first + 100)) for first in range(0, tokens, 100)]
    assert_same_bits(run(slice(None)), torch.cat(steps))


def rotated(x, angles, neox):
    """Each pair as a complex number, turned by its token's angle."""
    half, out = angles.shape[1], exact(x)
    pairs = out[..., : 2 * half].unflatten(2, (2, half) if neox else (half, 2))
    real, imaginary = pairs.unbind(2 if neox else 3)
    turned = torch.complex(real, imaginary) * torch.complex(angles.cos(), angles.sin())[:, None]
    real.copy_(turned.real)
    imaginary.copy_(turned.imag)
    return out


@given(
    st.integers(1, 6),
    st.integers(1, 5),
    st.integers(1, 70),
    st.integers(0, 40),
    st.booleans(),
    st.booleans(),
    DTYPES,
    LAYOUTS,
)
@example(2, 2, 300, 0, False, True, torch.float16, "dense")
def test_rotary_embedding(device, ops, tokens, heads, half, rest, neox, has_key, dtype, layout):
    make = Maker(device, dtype, layout)
    angles, positions = make(40, half, scale=3).double(), make.ids(40, tokens)
    query, key = make(tokens, heads, 2 * half + rest), make(tokens, 2, 2 * half + rest)
    turns = angles[positions.long()]
    expected = rotated(query, turns, neox), rotated(key, turns, neox) if has_key else exact(key)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    ops.rotary_embedding(query, key if has_key else None, positions, cos_sin, neox)
    assert_close(query, expected[0])
    assert_close(key, expected[1])


@pytest.mark.parametrize("position", [-1, 4, 2**62])
def test_rotating_by_a_position_outside_the_table_raises_or_gives_nan(device, position):
    make = Maker(device, torch.bfloat16)
    query, positions = make(2, 3, 8), make.ints([1, position], torch.int64)
    before = query.clone()
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"positions holds {position}; expected"):
            corex_ops.rotary_embedding(query, None, positions, make(4, 8))
        assert_same_bits(query, before)
    else:
        corex_ops.rotary_embedding(query, None, positions, make(4, 8))
        assert query[0].isfinite().all() and query[1].isnan().all()
