"""FP8 and 4-bit weights in every op that takes a weight, against float64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import corex_ops
from corex_ops import QuantizedWeight, pack_int4, reference
from corex_ops.formats import dequantize, parts_of_each
from tests.ops.cases import input_norm
from tests.ops.quantized import (
    FORMATS,
    FP8,
    FP8_LOW,
    FP8_ROWS,
    INT4,
    INT4_FORMATS,
    NVFP4,
    PLAIN,
    Format,
    from_fp8,
    from_nvfp4,
    moe_weights,
    row_length,
    several,
    weight,
)
from tests.tensors import DTYPES, LAYOUTS, Maker, assert_close, assert_same_bits, exact, laid_out

# Multiples of 64 reach the weight stream on a GPU.
SIZES = st.integers(1, 300) | st.integers(1, 9).map(lambda n: 64 * n)
GUESSED = [FP8, INT4, INT4_FORMATS[1]]  # from the values' dtype, if nobody names them
each_guessed = pytest.mark.parametrize("form", GUESSED, ids=str)
each_format = pytest.mark.parametrize("form", [*GUESSED, FP8_ROWS, NVFP4], ids=str)


@given(FORMATS, SIZES, SIZES)
def test_dequantize(form, rows, columns):
    pair = weight(Maker("cpu", torch.float32), form, 2, rows, row_length(form, columns))
    assert pair.given.shape == pair.exact.shape
    assert torch.equal(reference.dequantize(pair.given, torch.float64), pair.exact)
    assert torch.equal(reference.dequantize(pair.given[1], torch.float64), pair.exact[1])


@given(FORMATS, st.integers(1, 20), SIZES, SIZES, st.booleans(), st.booleans(), DTYPES, LAYOUTS)
@example(FP8, 1, 2048, 520, True, False, torch.bfloat16, "dense")
@example(FP8, 16, 4160, 132, True, True, torch.float16, "padded")
@example(INT4_FORMATS[1], 4, 4224, 136, True, False, torch.bfloat16, "dense")
@example(INT4_FORMATS[3], 13, 2304, 12, False, True, torch.float16, "dense")
@example(INT4, 1, 4096, 264, False, True, torch.bfloat16, "dense")
@example(NVFP4, 1, 2048, 522, True, False, torch.bfloat16, "dense")
@example(NVFP4, 1, 128, 264, False, True, torch.float16, "dense")
@example(NVFP4, 3, 4224, 132, True, True, torch.bfloat16, "padded")
@example(NVFP4, 13, 2176, 13, False, False, torch.float16, "dense")
@example(Format("nvfp4", 32), 2, 96, 7, False, True, torch.bfloat16, "dense")
@example(FP8_ROWS, 1, 2048, 521, True, False, torch.bfloat16, "dense")
@example(FP8_ROWS, 1, 64, 272, False, True, torch.float16, "dense")
@example(FP8_ROWS, 7, 4160, 132, True, True, torch.bfloat16, "dense")
@example(FP8_LOW, 1, 320, 96, False, True, torch.bfloat16, "dense")
@example(Format("fp8", 64), 5, 320, 192, False, False, torch.float16, "dense")
def test_linear(device, form, tokens, hidden, outputs, is_mixed, gated, dtype, layout):
    make, hidden = Maker(device, dtype, layout), row_length(form, hidden)
    forms = [form, PLAIN, form] if is_mixed else [form]
    weights = several([weight(make, each, outputs << gated, hidden) for each in forms])
    x, norm = make(tokens, hidden), list(input_norm(make, tokens, hidden).values())
    bias = make(outputs * len(forms))
    expected = reference.linear(x.double(), weights.exact, bias.double(), gated=gated)
    assert_close(corex_ops.linear(x, weights.given, bias, gated=gated), expected)
    normed, _ = corex_ops.add_rms_norm(x, *norm)
    out, _ = corex_ops.norm_linear(x, *norm, weights.given, gated=gated)
    assert_close(out, reference.linear(normed.double(), weights.exact, gated=gated), scale=2)


@given(
    FORMATS,
    st.integers(1, 7),
    st.tuples(SIZES, SIZES, st.just(0) | SIZES),
    st.integers(1, 8),
    st.booleans(),
    DTYPES,
)
@example(FP8, 1, (2048, 128, 128), 8, False, torch.bfloat16)
@example(FP8, 4, (1152, 256, 512), 8, True, torch.bfloat16)
@example(FP8, 5, (256, 512, 1088), 8, False, torch.float16)
@example(INT4, 1, (2048, 128, 128), 8, True, torch.bfloat16)
@example(INT4_FORMATS[1], 3, (2176, 256, 128), 8, False, torch.float16)
@example(INT4_FORMATS[3], 5, (256, 512, 640), 8, True, torch.bfloat16)
@example(NVFP4, 1, (2048, 512, 512), 8, False, torch.bfloat16)
@example(NVFP4, 1, (256, 128, 256), 8, True, torch.float16)
@example(NVFP4, 4, (1152, 256, 640), 8, False, torch.bfloat16)
@example(FP8_ROWS, 1, (2048, 128, 256), 8, False, torch.bfloat16)
@example(FP8_ROWS, 3, (1152, 256, 512), 8, True, torch.float16)
@example(FP8_LOW, 1, (256, 64, 64), 8, False, torch.bfloat16)
@example(FP8_LOW, 3, (256, 32, 0), 8, False, torch.bfloat16)
def test_fused_moe(device, form, tokens, sizes, experts, has_plain_shared, dtype):
    make, (hidden, width, shared) = Maker(device, dtype), [row_length(form, n) for n in sizes]
    shared_form = PLAIN if has_plain_shared else form
    weights = moe_weights(make, form, hidden, width, experts, shared, shared_form)
    x, routing = make(tokens, hidden), (min(3, experts), True)
    expected = reference.fused_moe(x.double(), *weights.exact, *routing)
    assert_close(corex_ops.fused_moe(x, *weights.given, *routing), expected)


@each_format
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_quantized_shared_expert_beside_plain_ones(device, form, tokens):
    make = Maker(device, torch.bfloat16)
    x, weights = make(tokens, 256), moe_weights(make, PLAIN, 256, 128, 4, 128, form)
    expected = reference.fused_moe(x.double(), *weights.exact, 2, True)
    assert_close(corex_ops.fused_moe(x, *weights.given, 2, True), expected)


@each_format
def test_the_ops_of_the_experts(device, ops, form):
    make = Maker(device, torch.float16)
    w13, w2 = weight(make, form, 5, 256, 384), weight(make, form, 5, 384, 128)
    x, ids, scores = make(3, 384), make.ids(5, 3, 2, low=-1), make(3, 2, dtype=torch.float32)
    activated = ops.experts_up(x, w13.given, ids)
    assert_close(activated, reference.experts_up(x.double(), w13.exact, ids), scale=2)
    expected = reference.experts_down(*exact([activated, w2.exact, ids, scores]))
    assert_close(ops.experts_down(activated, w2.given, ids, scores), expected)
    sizes = make.ints([1, 0, 0, 2, 0])
    expected = reference.grouped_linear(x.double(), w13.exact, sizes)
    assert_close(ops.grouped_linear(x, w13.given, sizes), expected)


@pytest.mark.parametrize("tokens", [1, 128])
def test_every_fp8_number_is_read_exactly(device, dtype, tokens):
    codes = torch.arange(256, device=device).byte()
    codes[[0x7F, 0xFF]] = 0  # not numbers
    values = codes[:, None].repeat(32, 128).view(torch.float8_e4m3fn)
    pair = from_fp8(values, torch.full((64, 1), 0.25, device=device))
    x = torch.eye(tokens, 128, device=device).to(dtype)
    assert torch.equal(corex_ops.linear(x, [pair.given]).double(), pair.exact.T[:tokens])


@pytest.mark.parametrize("tokens", [1, 4, 128])
def test_every_nvfp4_code_and_scale_is_read_exactly(device, dtype, tokens):
    """Zero and the subnormal scales too."""
    rows, columns = torch.arange(2048, device=device)[:, None], torch.arange(128, device=device)
    row_scales = 2.0 ** (rows[:, 0] % 3)
    pair = from_nvfp4((rows + columns) % 16, (rows // 16 + columns[:8]) % 127, row_scales)
    for first in range(0, 128, 128 if tokens == 128 else 9):
        x = torch.eye(128, device=device).roll(-first, 0)[:tokens].to(dtype)
        assert torch.equal(corex_ops.linear(x, [pair.given]).double(), x.double() @ pair.exact.T)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (0, lambda codes: codes.int(), "codes has dtype"),
        (0, lambda codes: codes[:, :8], "a multiple of 16 bytes"),
        (1, lambda scales: scales.float(), "scales has dtype"),
        (1, lambda scales: scales[:, :1], "scales has shape"),
        (1, lambda scales: (-scales.float()).to(scales.dtype), "a negative number"),
        (2, lambda row_scales: row_scales[:1], "row_scales has shape"),
    ],
)
def test_packing_nvfp4_refuses_what_it_cannot_hold(part, change, message):
    parts = [torch.zeros(2, 16).byte(), torch.ones(2, 2).to(torch.float8_e4m3fn), torch.ones(2)]
    parts[part] = change(parts[part])
    with pytest.raises(ValueError, match=message):
        corex_ops.pack_nvfp4(*parts)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_inputs_and_scales_far_from_one(device, tokens, size):
    make = Maker(device, torch.bfloat16)
    usual = weight(make, FP8, 8192, 512).given
    scales = usual.scales / size
    scales[0::2, 1], scales[1::2, 2] = 0, scales[1::2, 2] * 1e-9
    pair, x = from_fp8(usual.values, scales), make(tokens, 512, scale=size)
    assert_close(corex_ops.linear(x, [pair.given]), x.double() @ pair.exact.T)


@each_format
@pytest.mark.parametrize("layout", ["padded", "offset", "spaced", "transposed"])
def test_strided_values_and_scales(device, form, layout):
    make = Maker(device, torch.bfloat16)
    x, pair = make(3, 256), weight(make, form, 264, 256)
    given = pair.given
    values = laid_out(given.values.view(torch.uint8).int(), layout)
    values = torch.empty_strided(
        values.shape, values.stride(), dtype=torch.uint8, device=device
    ).copy_(values)
    strided = QuantizedWeight(
        values.view(given.values.dtype), laid_out(given.scales, layout), given.zeros, form.name
    )
    assert_close(corex_ops.linear(x, [strided]), x.double() @ pair.exact.T)


def test_two_formats_in_one_call(device):
    make = Maker(device, torch.bfloat16)
    weights = several([weight(make, form, 4096, 128) for form in (FP8, INT4)])
    x = make(40, 128)
    assert_close(corex_ops.linear(x, weights.given), reference.linear(x.double(), weights.exact))


@each_format
def test_a_token_has_the_same_bits_in_any_batch(device, form):
    make = Maker(device, torch.bfloat16)
    x, experts = make(70, 256), moe_weights(make, form, 256, 128, 4, 128).given
    narrow, wide = (weight(make, form, outputs, 256).given for outputs in (64, 2048))
    options = {"invariant": True, "fp8_inputs": True}
    for op in (
        lambda x: corex_ops.fused_moe(x, *experts, 2, True, **options),
        lambda x: corex_ops.linear(x, [narrow], **options),
        lambda x: corex_ops.linear(x, [wide], **options),
    ):
        assert_same_bits(torch.cat([op(part) for part in x.split([1, 4, 17, 48])]), op(x))


@each_format
def test_opcheck(device, form):
    make = Maker(device, torch.bfloat16)
    weights = [weight(make, each, 8, 128).given for each in (form, PLAIN)]
    values, scales, zeros, _, formats = parts_of_each(weights, False)
    # The check of the schema compares inputs, which torch cannot do in FP8.
    checks = ["test_faketensor"] + ["test_schema"] * (form.name != "fp8")
    parts = {"scales": scales, "zeros": zeros, "formats": formats}
    torch.library.opcheck(torch.ops.corex.linear, (make(2, 128), values), parts, test_utils=checks)


@each_guessed
def test_a_named_format_is_the_one_that_would_be_settled(device, form):
    make = Maker(device, torch.bfloat16)
    x, given = make(2, 128), weight(make, form, 8, 128).given
    values, scales, zeros = given.values, given.scales, given.zeros
    name = "fp8" if form == FP8 else "int4"
    assert QuantizedWeight(values, scales, zeros).format == name
    expected = corex_ops.linear(x, [QuantizedWeight(values, scales, zeros, name)])
    assert_same_bits(torch.ops.corex.linear(x, [values], scales=[scales], zeros=[zeros]), expected)


@each_guessed
@pytest.mark.parametrize("ops", [corex_ops, reference], ids=["kernel", "reference"])
def test_the_name_decides_and_not_the_dtype(device, form, ops):
    make = Maker(device, torch.bfloat16)
    stack = moe_weights(make, form, 128, 128, 4, 128).given[2]
    misnamed = QuantizedWeight(stack.values, stack.scales, format="int4" if form == FP8 else "fp8")
    with pytest.raises((ValueError, RuntimeError), match=r"has dtype .*; expected"):
        ops.linear(make(2, 128), [misnamed[0]])
    with pytest.raises((ValueError, RuntimeError), match=r"has dtype .*; expected"):
        ops.grouped_linear(make(4, 128), misnamed, torch.ones(4, device=device).int())


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ("fp4", r"weights\[0\] has the format 'fp4'; expected plain or fp8 or int4"),
        ("plain", "has scales or zeros; expected none, since it is plain"),
        ("fp8 fp8", "formats holds 2 entries; expected 1"),
    ],
)
def test_wrong_names_are_refused(device, formats, message):
    make = Maker(device, torch.bfloat16)
    given = weight(make, FP8, 8, 128).given
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.ops.corex.linear(make(2, 128), [given.values], scales=[given.scales], formats=formats)
    with pytest.raises(ValueError, match=f"format is '{formats}'; expected fp8 or int4"):
        QuantizedWeight(given.values, given.scales, format=formats)


@each_format
def test_a_function_that_makes_a_weight_compiles(device, form):
    make = Maker(device, torch.bfloat16)
    x, given = make(2, 128), weight(make, form, 8, 128).given

    def project(x, *parts):
        return corex_ops.linear(x, [QuantizedWeight(*parts, form.name)])

    compiled = torch.compile(project, backend="aot_eager", fullgraph=True)
    parts = given.values, given.scales, given.zeros
    assert_same_bits(compiled(x, *parts), corex_ops.linear(x, [given]))


@each_format
def test_compiles_whole(device, form):
    make = Maker(device, torch.bfloat16)
    x, weights = make(2, 128), moe_weights(make, form, 128, 128, 4, 128).given
    compiled = torch.compile(corex_ops.fused_moe, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(x, *weights, 2, True), corex_ops.fused_moe(x, *weights, 2, True))


@each_format
@pytest.mark.parametrize(("place", "name"), [(1, "w13"), (2, "w2")])
def test_wrong_scales_are_named(device, form, place, name):
    make = Maker(device, torch.bfloat16)
    weights = moe_weights(make, form, 256, 256, 4, 128).given
    right = weights[place]
    for scales in (right.scales[..., :-1], right.scales[0], right.scales.half()):
        weights[place] = QuantizedWeight(right.values, scales, right.zeros, form.name)
        with pytest.raises((ValueError, RuntimeError), match=f"scales of {name} has"):
            corex_ops.fused_moe(make(1, 256), *weights, 2, True)
    weights[place] = right.values
    with pytest.raises((ValueError, RuntimeError), match=f"{name} has (no scales|dtype)"):
        corex_ops.fused_moe(make(1, 256), *weights, 2, True)


@pytest.mark.parametrize(
    ("codes", "scales", "zeros", "message"),
    [
        (torch.full((2, 64), 16).byte(), (2, 2), None, "codes holds 16"),
        (torch.zeros(2, 64).int(), (2, 2), None, "codes has dtype"),
        (torch.zeros(2, 64).byte(), (2, 4), None, "scales has shape"),
        (torch.zeros(2, 64).byte(), (2, 2), torch.zeros(2, 1).byte(), "zeros has shape"),
    ],
)
def test_packing_refuses_what_it_cannot_hold(codes, scales, zeros, message):
    with pytest.raises(ValueError, match=message):
        pack_int4(codes, torch.ones(scales), zeros)


@each_format
def test_dequantizing_needs_nothing_of_the_host(form):
    """A CUDA graph captures it, for weights that no kernel takes."""
    ran = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    given = weight(Maker("cpu", torch.bfloat16), form, 128, 256).given
    with Watch():
        dequantize(given, torch.bfloat16)
    assert ran and not {"lift_fresh", "_local_scalar_dense", "nonzero"} & set(ran)
