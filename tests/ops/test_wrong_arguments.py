import re
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import corex_ops
from tests.ops.cases import every_op
from tests.tensors import Maker, assert_same_bits


def refuse(device, name, change, message):
    arguments = every_op(Maker(device, torch.bfloat16), 3)[name]
    arguments |= {key: edit(arguments.get(key)) for key, edit in change.items()}
    before = {key: arguments[key].clone() for key in ("state", "conv_state") if key in arguments}
    with pytest.raises(ValueError, match=re.escape(f"corex::{name}: {message}")):
        getattr(corex_ops, name)(**arguments)
    for key, value in before.items():
        assert_same_bits(arguments[key], value)


def ints(*values):
    return lambda _: torch.tensor(values)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("linear", {"x": lambda x: x[None]}, "x has shape (1, 3, 256); expected (T, H)"),
        (
            "linear",
            {"x": lambda x: x[:, :9]},
            "weights[0] has shape (96, 256); expected (N0=96, H=9)",
        ),
        ("linear", {"x": torch.Tensor.half}, "weights[0] has dtype bfloat16; expected float16"),
        (
            "linear",
            {"x": torch.Tensor.double},
            "x has dtype float64; expected bfloat16 or float16 or",
        ),
        ("linear", {"weights": lambda _: []}, "weights holds 0 tensors; expected 1 to 4"),
        (
            "norm_linear",
            {"residual": lambda r: r[:2]},
            "residual has shape (2, 256); expected (T=3,",
        ),
        ("topk_softmax", {"top_k": lambda _: 17}, "top_k is 17; expected 1 to 16"),
        (
            "experts_up",
            {"ids": torch.Tensor.float},
            "ids has dtype float32; expected int32 or int64",
        ),
        ("experts_up", {"w13": lambda w: w[:, 1:]}, "w13 has 127 rows an expert; expected an even"),
        ("reduce_experts", {"order": lambda _: "any"}, "order is 'any'; expected serial_float"),
        (
            "fused_moe",
            {"w2": lambda w: w[..., :9]},
            "w13 has shape (16, 128, 256); expected (E=16, 2I=18,",
        ),
        ("fused_moe", {"shared": lambda s: s[:2]}, "shared holds 2 tensors"),
        (
            "gdn_decode",
            {"norm_weight": lambda w: w[1:]},
            "norm_weight has shape (127); expected (Dv=128)",
        ),
        ("gdn_decode", {"qkv": lambda x: x[:, 1:]}, "qkv has 1023 channels; expected 2 * Hk * Dk"),
        ("gdn_decode", {"conv_state": lambda s: s.mT}, "conv_state has shape (5, 3, 1024)"),
        ("gdn_decode", {"slots": lambda _: None}, "state holds 5 sequences; expected 3"),
        ("gdn_decode", {"state": lambda s: s[:1].expand_as(s)}, "state is changed in place, but"),
        ("gdn_qk_map", {"heads": lambda _: 3}, "heads is 3; expected a positive multiple of Hk=2"),
        ("gdn_recurrence", {"state": lambda s: s[:, :2]}, "state has shape (5, 2, 128, 128)"),
        ("sort_routes", {"experts": lambda _: -1}, "experts is -1; expected 1 to"),
        ("grouped_linear", {"sizes": lambda s: s[:2]}, "sizes has shape (2); expected (E=3)"),
        ("rms_norm_into", {"out": lambda o: o[:1].expand_as(o)}, "out is changed in place, but"),
        ("qk_norm_rope", {"cos_sin": lambda t: t[:, 1:]}, "cos_sin has 63 columns"),
        ("qk_norm_rope", {"positions": lambda p: p.expand(3, 3)}, "with three rows of positions"),
        ("sample", {"settings": lambda s: s[:, 1:]}, "settings has shape (4, 17); expected (S=4, "),
        (
            "sample",
            {"logits": lambda x: x[:, :0]},
            "logits has 0 tokens a row; expected 1 to 262144",
        ),
        (
            "sample",
            {"bitmask": lambda m: m[:, 1:]},
            "bitmask has shape (3, 31); expected (M=3, V/32",
        ),
        ("sample", {"stops": lambda s: s[:, ::2]}, "stops has a last stride of 2; expected 1"),
        ("sample", {"seen": lambda _: None}, "counts and seen come together"),
        ("offer_tokens", {"first_token": lambda _: 8}, "first_token is 8; expected a multiple of"),
        ("offer_tokens", {"first_token": lambda _: 512}, "logits has 512 tokens a row; expected 1"),
        ("offer_tokens", {"count": lambda _: 513}, "count is 513; expected 1 to 512"),
        ("offer_tokens", {"vocabulary": lambda _: 999}, "counts has shape (4, 1000); expected (S"),
        ("sample_offers", {"vocabulary": lambda _: 0}, "vocabulary is 0; expected 1 to 262144"),
        ("sample_offers", {"offers": lambda o: o.repeat(22, 1, 1, 1)}, "offers holds 528 for a"),
        ("sample_offers", {"offers": lambda o: o[..., :1]}, "offers has shape (3, 3, 8, 1)"),
        ("sample", {"history": lambda _: None}, "word_tokens needs a history"),
        ("sample", {"token_ids": lambda _: None}, "max_drafts is 7, which needs starts and token_"),
    ],
)
def test_the_error_names_the_argument(device, name, change, message):
    refuse(device, name, change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("experts_up", {"ids": lambda ids: ids * 0 + 16}, "ids holds 16; expected less than 16"),
        ("gdn_decode", {"slots": ints(1, 2, 5)}, "slots holds 5; expected less than 5"),
        ("gdn_decode", {"slots": ints(1, 2, 1)}, "slots holds 1 twice"),
        ("gdn_conv", {"starts": ints(0, 2, 1, 3)}, "starts falls from 2 to 1"),
        ("gdn_conv", {"starts": ints(0, 1, 2, 4)}, "starts holds 4; expected less than 4"),
        ("qk_norm_rope", {"positions": ints(0, -1, 2)}, "positions holds -1; expected at least 0"),
        ("sample", {"slots": ints(0, 4)}, "slots holds 4; expected less than 4"),
        ("sample", {"starts": ints(0, 3, 2)}, "starts gives request 1 -1 rows; expected 0 to"),
        ("sample", {"mask_rows": ints(0, -1, 3)}, "mask_rows holds 3; expected less than 3"),
    ],
)
def test_the_cpu_also_checks_indices(name, change, message):
    refuse("cpu", name, change, message)


@pytest.mark.gpu
def test_tensors_on_two_devices():
    refuse("cuda", "gdn_decode", {"slots": torch.Tensor.cpu}, "slots is on cpu; expected cuda:0")


def tensor_places(arguments):
    """Each tensor argument's name, and a function that gives the arguments with it replaced."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            yield value, lambda new, name=name: arguments | {name: new}
        elif isinstance(value, list):
            for i, item in enumerate(value):
                yield (
                    item,
                    lambda new, n=name, v=value, i=i: arguments | {n: [*v[:i], new, *v[i + 1 :]]},
                )


@pytest.mark.parametrize("name", every_op(Maker("cpu", torch.bfloat16), 3))
def test_any_tensor_on_meta_is_refused(device, name):
    places = list(tensor_places(every_op(Maker(device, torch.bfloat16), 3)[name]))
    for tensor, replaced in places if len(places) > 1 else ():
        with pytest.raises(ValueError, match=f"corex::{name}: .* is on "):
            getattr(corex_ops, name)(**replaced(tensor.to("meta")))


@pytest.mark.parametrize("part", ["values", "scales", "zeros"])
def test_a_part_of_a_quantized_weight_on_meta_is_refused(device, part):
    codes, zeros = (torch.zeros(8, n, dtype=torch.uint8, device=device) for n in (64, 2))
    weight = corex_ops.pack_int4(codes, torch.ones(8, 2, device=device), zeros)
    parts = {name: getattr(weight, name) for name in ("values", "scales", "zeros")}
    moved = corex_ops.QuantizedWeight(**parts | {part: parts[part].to("meta")})
    with pytest.raises(ValueError, match=r"corex::linear: .* is on "):
        corex_ops.linear(torch.ones(1, 64, device=device), [moved])


def test_an_output_that_partly_overlaps_an_input_is_refused(device):
    x, weight = torch.randn(5, 64, device=device), torch.ones(64, device=device)
    before = x.clone()
    for arguments, pair in [
        ((x[1:], x[:-1], None, weight), "out is changed in place, but overlaps x"),
        ((x[:2], x[3:], x[1:3], weight), "out is changed in place, but overlaps residual"),
        ((x[:2], x[3:], x[:2], weight), "out is changed in place, but overlaps residual"),
        ((x[:2], x[3:], None, x[0]), "out is changed in place, but overlaps weight"),
        ((x[:1], x[2:3], x.flatten()[None, 130:194], weight), "residual is changed in place, but"),
        ((x.flatten().unfold(0, 64, 32)[:2], x[3:], None, weight), "its elements share memory"),
    ]:
        with pytest.raises(ValueError, match=pair):
            corex_ops.rms_norm_into(*arguments, 1e-6)
    assert_same_bits(x, before)


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("gdn_prefill", "out", "gate"),
        ("gdn_decode", "conv_state", "qkv"),
        ("gdn_conv", "state", "x"),
        ("write_kv", "key_cache", "value_cache"),
        ("write_kv", "value_cache", "key"),
        ("gather_kv", "key", "key_cache"),
        ("attention_decode", "key_cache", "query"),
        ("attention_prefill", "out", "gate"),
        ("rotary_embedding", "query", "key"),
    ],
)
def test_no_op_writes_into_another_argument(device, name, written, read):
    arguments = every_op(Maker(device, torch.bfloat16), 3)[name]
    sizes = [arguments[key].shape for key in (written, read)]
    memory = arguments[read].new_zeros(sum(size.numel() for size in sizes))
    arguments[written] = memory[: sizes[0].numel()].view(sizes[0])
    arguments[read] = memory[sizes[0].numel() - 1 : -1].view(sizes[1])
    with pytest.raises(ValueError, match="is changed in place, but overlaps"):
        getattr(corex_ops, name)(**arguments)


LAYOUTS = st.tuples(st.integers(0, 12), st.integers(1, 12), st.integers(1, 12))


@settings(max_examples=400)
@given(st.integers(1, 4), st.integers(1, 4), LAYOUTS, LAYOUTS)
def test_overlap_is_judged_element_by_element(rows, columns, first, second):
    def place(memory):
        return [memory.as_strided((rows, columns), steps, at) for at, *steps in (first, second)]

    written, read = (view.flatten().tolist() for view in place(torch.arange(96)))
    is_fine = len(set(written)) == len(written) and (written == read or {*written}.isdisjoint(read))
    (out, x), weight = place(torch.randn(96)), torch.ones(columns)
    expected = x.double() / (x.double().square().mean(1, keepdim=True) + 1e-6).sqrt()
    with nullcontext() if is_fine else pytest.raises(ValueError, match="is changed in place"):
        corex_ops.rms_norm_into(out, x, None, weight, 1e-6)
        torch.testing.assert_close(out, expected.float())
