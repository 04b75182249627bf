import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits

IDS = st.sampled_from([torch.int32, torch.int64])
SIZE = st.integers(1, 70) | st.sampled_from([8, 64, 256])


@given(st.integers(0, 300), st.integers(1, 600) | st.integers(1, 5), IDS, LAYOUTS)
@example(20_000, 512, torch.int32, "dense")
def test_sort_routes(device, ops, count, experts, id_type, layout):
    ids = Maker(device, None, layout).ids(experts + 2, count, low=-2, dtype=id_type)
    listed = ids.tolist()
    order = sorted((i for i in range(count) if 0 <= listed[i] < experts), key=listed.__getitem__)
    position_of = {route: position for position, route in enumerate(order)}
    positions, routes, sizes = ops.sort_routes(ids, experts)
    assert {positions.dtype, routes.dtype, sizes.dtype} == {torch.int32}
    assert positions.tolist() == [position_of.get(i, -1) for i in range(count)]
    assert routes.tolist() == order + [-1] * (count - len(order))
    assert sizes.tolist() == [listed.count(expert) for expert in range(experts)]


def test_an_id_that_wraps_into_range_as_int32_is_not_counted(device, ops):
    ids = torch.tensor([2**32 + 1, 1, -(2**63), 2**63 - 1], device=device)
    results = [result.tolist() for result in ops.sort_routes(ids, 2)]
    assert results == [[-1, 0, -1, -1], [1, -1, -1, -1], [0, 1]]


@given(st.integers(0, 9), st.integers(1, 6), st.integers(1, 5), SIZE, DTYPES, LAYOUTS, IDS)
@example(3, 2, 2, 5000, torch.bfloat16, "dense", torch.int32)
def test_gather_rows(device, ops, count, entries, rows, size, dtype, layout, id_type):
    make = Maker(device, dtype, layout)
    source, ids = make(entries, rows, size), make.ids(entries, count, low=-1, dtype=id_type)
    out = ops.gather_rows(source, ids)
    assert out.shape == (count, rows, size)
    for copy, index in zip(out, ids.tolist(), strict=True):
        assert_same_bits(copy, source[index] if index >= 0 else torch.zeros_like(copy))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("step", [1, 2])
def test_gather_rows_keeps_every_bit_pattern(device, half, step):
    bits = torch.arange(-(2**15), 2**15, device=device).short()
    source = bits.view(half).view(1, 256, 256)[..., ::step]
    assert_same_bits(corex_ops.gather_rows(source, torch.tensor([0], device=device)), source)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=9),
    st.integers(0, 2),
    SIZE,
    SIZE,
    DTYPES,
    LAYOUTS,
    IDS,
)
def test_grouped_linear(device, ops, sizes, spare, hidden, outputs, dtype, layout, id_type):
    make = Maker(device, dtype, layout)
    x, weight = make(sum(sizes) + spare, hidden), make.matrix(len(sizes), outputs, hidden)
    x[sum(sizes) :] = float("nan")
    groups = zip(x[: sum(sizes)].split(sizes), weight, strict=True)
    expected = torch.cat([rows.double() @ matrix.double().T for rows, matrix in groups])
    spaced = make.ints(sizes, id_type).repeat_interleave(2)[::2]
    out = ops.grouped_linear(x, weight, spaced)
    assert out.shape == (len(x), outputs)
    assert_close(out[: sum(sizes)], expected)
    assert not out[sum(sizes) :].any()


@pytest.mark.parametrize("sizes", [[2, -1, 1], [2, 2, 1], [2**63 - 1, 2**63 - 1, 2]])
def test_bad_sizes_are_refused_or_show(device, sizes):
    make = Maker(device, torch.float16)
    arguments = make(4, 8), make(3, 5, 8), make.ints(sizes, torch.int64)
    if device.type == "cuda":
        assert corex_ops.grouped_linear(*arguments).isnan().all()
    else:
        with pytest.raises(ValueError, match=r"sizes (holds|adds up to)"):
            corex_ops.grouped_linear(*arguments)


def test_an_id_past_the_last_entry_is_refused_or_shows(device):
    make = Maker(device, torch.float16)
    arguments = make(3, 2, 8), make.ints([3, 2**40], torch.int64)
    if device.type == "cuda":
        assert corex_ops.gather_rows(*arguments).isnan().all()
    else:
        with pytest.raises(ValueError, match="ids holds 3; expected less than 3"):
            corex_ops.gather_rows(*arguments)
