"""`gdn_prefill`, mostly at the sizes that a GPU takes in chunks on tensor cores."""

from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from corex_ops import reference
from corex_ops.compat import corex_gdn_chunk_recurrent
from corex_ops.planner import has_tensor_cores
from tests.ops.cases import conv_arguments, delta_rule_arguments, gdn_arguments
from tests.ops.test_gdn import NAN, coarsest, exact_copy, ragged_batch
from tests.tensors import (
    DTYPES,
    LAYOUTS,
    ROUNDING,
    Maker,
    assert_all_same,
    assert_same_bits,
    exact,
    kernels_of,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PER_TOKEN, POOLS = ("qkv", "gate", "b", "a"), ("conv_state", "state")
LENGTHS = st.lists(st.integers(0, 3) | st.integers(60, 200), min_size=1, max_size=5)
each_half = pytest.mark.parametrize("half", [BF16, FP16], ids=["bf16", "fp16"])


def prefill(arguments, ops=corex_ops):
    out = torch.empty_like(arguments["gate"], memory_format=torch.contiguous_format).fill_(NAN)
    ops.gdn_prefill(out, **arguments)
    return out


def prompt(make, tokens, *shapes, **options):
    """One sequence in slot 1 of 3."""
    gdn = gdn_arguments(make, tokens, 3, *(shapes or (1, 2)), **options)
    return gdn | {"slots": make.ints([1]), "starts": make.ints([0, tokens])}


def with_own_pools(arguments):
    return arguments | {name: arguments[name].clone() for name in POOLS}


def piece(arguments, first, end):
    starts = arguments["starts"].new_tensor([0, end - first])
    return arguments | {name: arguments[name][first:end] for name in PER_TOKEN} | {"starts": starts}


def in_float64(arguments):
    """The output and the states. It goes on from the rounded convolution, as the kernels do."""
    wide = exact_copy(arguments)
    batch = {k: wide[k] for k in ("slots", "starts", "has_state", "null_slot") if k in wide}
    mixed = corex_ops.gdn_conv(**conv_arguments(with_own_pools(arguments)), **batch)
    reference.gdn_conv(**conv_arguments(wide), **batch)
    core = reference.gdn_delta_rule(**delta_rule_arguments(wide | {"qkv": exact(mixed)}), **batch)
    out = reference.gated_rms_norm(core, wide["gate"], wide["norm_weight"], wide["eps"])
    return out, wide["conv_state"], wide["state"]


def assert_rows_close(actual, expected, dtype):
    """Each row on its own, so that no bad one hides. Sums can cancel, hence the mean's share."""
    errors, sizes = (actual.double() - expected.double()).norm(dim=-1), expected.norm(dim=-1)
    excess = errors - ROUNDING[dtype] * (sizes + sizes.mean() / 2)
    assert (excess <= 0).all(), f"rows {(~(excess <= 0)).nonzero()[:8].tolist()} are off"


def assert_matches_float64(arguments):
    expected, conv_state, state = in_float64(arguments)
    out, pool = prefill(arguments), arguments["state"]
    assert_rows_close(out, expected, out.dtype)
    assert_rows_close(pool, state, coarsest(out.dtype, pool.dtype))
    assert_same_bits(arguments["conv_state"], conv_state.to(out.dtype))


@given(
    LENGTHS,
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([(128, 128, 4), (128, 128, 4), (128, 128, 4), (128, 128, 2), (20, 128, 4)]),
    DTYPES,
    DTYPES,
    LAYOUTS,
)
@example([330, 70, 1, 64, 2], 2, 2, (128, 128, 4), BF16, FP32, "dense")
@example([330, 70, 1, 64, 2], 2, 2, (128, 128, 4), FP16, FP32, "dense")
@example([1, 1, 65, 129], 1, 3, (128, 128, 4), BF16, BF16, "padded")
@example([66], 1, 9, (128, 128, 4), FP16, FP16, "dense")
def test_prefill(device, lengths, key_heads, repeats, sizes, dtype, state_type, layout):
    make = Maker(device, dtype, layout)
    shapes = key_heads, key_heads * repeats, *sizes
    gdn = gdn_arguments(make, sum(lengths) + 2, 6, *shapes, state=state_type)
    assert_matches_float64(gdn | ragged_batch(make, lengths))


@each_half
@pytest.mark.parametrize("a_log", [-12, 3, 12], ids=["slow", "fast", "total"])
def test_decay_of_any_speed(device, half, a_log):
    arguments = prompt(Maker(device, half), 300)
    arguments["a_log"].fill_(a_log)
    assert_matches_float64(arguments)


@each_half
def test_a_key_that_repeats(device, half):
    """With beta near one and no decay, the chunk's system is as ill-conditioned as it gets."""
    arguments = prompt(Maker(device, half), 200)
    arguments["qkv"][:, :256] = arguments["qkv"][0, :256].clone()
    arguments["b"].fill_(6)
    arguments["a_log"].fill_(-12)
    expected, _, _ = in_float64(arguments)
    # A token reads its own value back as a sum of up to 64 writes, each rounded.
    errors = (prefill(arguments) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 4 * ROUNDING[half]


@pytest.mark.gpu
@pytest.mark.overlapping
@pytest.mark.parametrize(
    ("heads", "lengths"), [(32, [1500]), (48, [1500]), (32, [700, 1, 130, 64, 300, 2])]
)
def test_a_models_heads(heads, lengths):
    """On Hopper the scan runs beside the parallel pass, after a part of it, and after all of it."""
    make = Maker("cuda", BF16)
    gdn = gdn_arguments(make, sum(lengths), len(lengths), 16, heads)
    assert_matches_float64(gdn | {"starts": make.ints([0, *accumulate(lengths)])})


def test_many_decodes_beside_prompts(device):
    make, lengths = Maker(device, BF16), [1] * 150 + [70, 5]
    gdn = gdn_arguments(make, sum(lengths), len(lengths), 1, 2)
    alone = with_own_pools(gdn) | {name: gdn[name][:150] for name in PER_TOKEN}
    batch = gdn | {"starts": make.ints([0, *accumulate(lengths)])}
    out = prefill(with_own_pools(batch))
    assert_matches_float64(batch)
    if device.type == "cuda" and not has_tensor_cores(device, BF16):
        return  # There the decode op has a tuned kernel, and the prefill op has none.
    assert_same_bits(out[:150], corex_ops.gdn_decode(**alone, slots=make.ints(list(range(150)))))
    assert_same_bits(gdn["state"][:150], alone["state"][:150])


@pytest.mark.parametrize("size", [128, 20])
def test_a_checkpoint_holds_what_its_tokens_alone_leave(device, dtype, ops, size):
    make, lengths, offsets = Maker(device, dtype), [1, 200, 70, 130, 65], [0, 128, 64, 64, 0]
    gdn = gdn_arguments(make, sum(lengths), 9, 1, 2, size, size) | ragged_batch(make, lengths)
    gdn["slots"] = make.ints([5, 4, 3, 2, 1])
    plain, targets = with_own_pools(gdn), [8, 6, 7, 0, 8]
    expected = with_own_pools(gdn)
    for b in (1, 2):
        first = int(gdn["starts"][b])
        part = piece(with_own_pools(gdn), first, first + offsets[b])
        prefill(part | {key: gdn[key][b : b + 1] for key in ("slots", "has_state")}, ops)
        for name in POOLS:
            expected[name][targets[b]] = part[name][5 - b]
    wanted = {"checkpoint_offsets": make.ints(offsets), "checkpoint_slots": make.ints(targets)}
    assert_same_bits(prefill(gdn | wanted, ops), prefill(plain, ops))
    for name in POOLS:
        expected[name][1:6] = plain[name][1:6]
        assert_rows_close(gdn[name], expected[name], FP32)


@pytest.mark.parametrize(("offset", "slot"), [(63, 2), (-64, 2), (128, 2), (192, 2), (64, 3)])
def test_a_bad_checkpoint_changes_no_state(device, offset, slot):
    make = Maker(device, BF16)
    arguments = prompt(make, 128)
    before = with_own_pools(arguments)
    arguments |= {"checkpoint_offsets": make.ints([offset]), "checkpoint_slots": make.ints([slot])}
    if device.type == "cuda":
        assert prefill(arguments).isnan().all()
    else:
        with pytest.raises(ValueError, match=r"checkpoint_\w+ holds"):
            prefill(arguments)
    assert_all_same([arguments[name] for name in POOLS], [before[name] for name in POOLS])


def test_a_checkpoint_needs_both_arguments_and_its_own_slot():
    make = Maker("cpu", BF16)
    arguments = prompt(make, 70) | {"checkpoint_offsets": make.ints([64])}
    with pytest.raises(ValueError, match="expected both or neither"):
        prefill(arguments)
    with pytest.raises(ValueError, match="checkpoint_slots holds 1, which is in use"):
        prefill(arguments | {"checkpoint_slots": make.ints([1])})


@each_half
@pytest.mark.parametrize("tokens", [1, 2, 5, 70])
def test_a_recycled_slot(device, half, tokens):
    results = []
    for filler, has_state in ((NAN, False), (0.0, True)):
        make = Maker(device, half)
        arguments = prompt(make, tokens) | {"has_state": make.ints([has_state], torch.bool)}
        pools = [arguments[name].fill_(filler)[1] for name in POOLS]
        results.append([prefill(arguments), *pools])
    assert all(result.isfinite().all() for result in results[0])
    assert_all_same(*results)


@each_half
@pytest.mark.parametrize("cut", [1, 63, 64, 128])
def test_a_prefill_in_pieces(device, half, cut):
    arguments = prompt(Maker(device, half), 130)
    expected, conv_state, state = in_float64(arguments)
    outs = [prefill(piece(arguments, *edges)) for edges in pairwise([0, cut, 130])]
    assert_rows_close(torch.cat(outs), expected, half)
    assert_rows_close(arguments["state"], state, half)
    assert_same_bits(arguments["conv_state"], conv_state.to(half))


def test_padding_holds_nan(device, ops):
    make = Maker(device, BF16)
    arguments = prompt(make, 150)
    alone = with_own_pools(piece(arguments, 3, 73))
    for name in PER_TOKEN:
        arguments[name][:3] = arguments[name][73:] = NAN
    batch = {"slots": make.ints([0, 1, -1]), "starts": make.ints([1, 3, 73, 140]), "null_slot": 0}
    out = prefill(arguments | batch, ops)
    assert not out[:3].any() and not out[73:].any()
    assert_rows_close(out[3:73], prefill(alone, ops), BF16)
    for name in POOLS:
        assert_rows_close(arguments[name], alone[name], FP32)


@each_half
@pytest.mark.parametrize("tokens", [2, 7, 8, 9, 16, 17, 63, 65])
def test_nothing_is_read_beyond_a_sequence(device, half, tokens):
    make = Maker(device, half)
    whole = prompt(make, tokens + 200)
    for name in PER_TOKEN:
        whole[name][:4] = whole[name][4 + tokens :] = NAN
    arguments = piece(whole, 4, 4 + tokens) | {"has_state": make.ints([False], torch.bool)}
    assert_matches_float64(arguments)


def test_fp16_overflows_before_the_norm(device, ops):
    arguments = prompt(Maker(device, FP16), 70)
    for name in ("qkv", "state", "conv_weight", "dt_bias"):
        arguments[name].zero_()
    arguments["state"][..., 0] = 1e6
    arguments["qkv"][:, [0, 128]] = 20  # e0 once it has length one
    arguments["conv_weight"][:, -1] = 1
    for name, value in {"b": -100, "a": -100, "gate": 1, "norm_weight": 1}.items():
        arguments[name].fill_(value)
    out = prefill(arguments, ops)
    torch.testing.assert_close(out, torch.full_like(out, 0.7311), atol=5e-4, rtol=0)


def test_fp16_follows_a_huge_state_as_it_decays(device):
    arguments = prompt(Maker(device, FP16), 900)
    arguments["state"][:, :, ::3] *= 1e6
    arguments["a_log"].fill_(-4)  # Within one chunk, fp16 cannot hold a decay below about 1e-3.
    arguments["dt_bias"].fill_(1)
    expected, _, state = in_float64(arguments)
    assert state[1].abs().max() < 100
    assert_rows_close(prefill(arguments), expected, FP16)
    assert_rows_close(arguments["state"][1], state[1], FP16)


def test_strided_gates_and_output(device):
    make = Maker(device, BF16)
    arguments, ba = prompt(make, 70), make(70, 4)
    strided = with_own_pools(arguments) | {"b": ba[:, ::2], "a": ba[:, 1::2]}
    expected = prefill(arguments | {name: strided[name].contiguous() for name in ("b", "a")})
    buffer = make(70, 3, 128).fill_(7)
    corex_ops.gdn_prefill(buffer[:, 1:], **strided)
    assert_same_bits(buffer[:, 1:], expected)
    assert (buffer[:, 0] == 7).all()


@pytest.mark.large
def test_a_large_padded_pool(device):
    make, stride, size = Maker(device, BF16), 540_672, 32 * 128 * 128
    small = prompt(make, 70, 16, 32) | {"checkpoint_offsets": make.ints([64])}
    pages = torch.empty(3973, stride, device=device)
    pages[-3:] = 7
    large = small | {
        "state": pages[:, :size].unflatten(1, (32, 128, 128)),
        "conv_state": small["conv_state"].new_empty(3973, 3, 8192).transpose(1, 2),
    }
    for name in POOLS:
        large[name][-1] = small[name][1]
    out = prefill(large | {"slots": make.ints([3972]), "checkpoint_slots": make.ints([3971])})
    assert_same_bits(out, prefill(small | {"checkpoint_slots": make.ints([0])}))
    assert_all_same([large[name][-2:] for name in POOLS], [small[name][:2] for name in POOLS])
    assert (pages[-3] == 7).all() and (pages[-2:, size:] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("starts", [[0, 500, 130], [-70, 60, 130], [130, 0, 130], [0, 130, 2]])
def test_on_a_gpu_bad_offsets_stay_in_bounds(starts):
    make = Maker("cuda", BF16)
    arguments = prompt(make, 130) | {"slots": make.ints([1, 1 << 30]), "starts": make.ints(starts)}
    before, buffer = with_own_pools(arguments), make(390, 2, 128).fill_(7)
    corex_ops.gdn_prefill(buffer[130:260], **arguments)
    assert (buffer[:130] == 7).all() and (buffer[260:] == 7).all()
    assert_all_same([arguments[name][::2] for name in POOLS], [before[name][::2] for name in POOLS])


@pytest.mark.gpu
@pytest.mark.overlapping
@each_half
def test_sums_in_arrival_order(half):
    arguments = prompt(Maker("cuda", half), 2000, 16, 32)
    copies = [with_own_pools(arguments) for _ in range(30)]
    first, *others = [[prefill(copy), copy["state"]] for copy in copies]
    for results in others:
        assert_all_same(results, first)


@pytest.mark.gpu
@pytest.mark.profiled
@each_half
def test_the_tuned_kernels_run(half):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs tensor cores from Ampere on")
    make = Maker("cuda", half)
    arguments = prompt(make, 100)
    batch = {name: arguments[name] for name in ("slots", "starts")}
    heads, gates = make.matrix(1, 100, 2, 128), make(1, 100, 2).sigmoid()
    rule = corex_gdn_chunk_recurrent.torch_chunk_gated_delta_rule

    whole = kernels_of(partial(prefill, arguments))
    assert "scan_kernel" in whole and "run_tasks" not in whole
    assert "conv_kernel" in kernels_of(
        partial(corex_ops.gdn_conv, **conv_arguments(arguments), **batch)
    )
    assert "scan_kernel" in kernels_of(partial(rule, heads, heads, heads, -gates, gates))


@pytest.mark.gpu
@pytest.mark.large
@each_half
@pytest.mark.parametrize("a_log", [-8, 1], ids=["slow", "fast"])
def test_32k_tokens_are_as_exact_as_in_vllm(half, a_log):
    stock = pytest.importorskip("vllm.third_party.flash_linear_attention.ops.chunk")
    make = Maker("cuda", half)
    gdn = prompt(make, 32768, 2, 4)
    batch = {name: gdn[name] for name in ("slots", "starts")}
    gdn["a_log"].fill_(a_log)
    truth, _, true_state = in_float64(gdn)
    mixed = corex_ops.gdn_conv(**conv_arguments(with_own_pools(gdn)), **batch)
    b, a = gdn["b"].float()[None], gdn["a"].float()[None]
    log_decay = -gdn["a_log"].exp() * torch.nn.functional.softplus(a + gdn["dt_bias"])
    core, state = stock.chunk_gated_delta_rule(
        *(x[None].contiguous() for x in reference.gdn.split_heads(mixed, gdn["state"])),
        log_decay,
        b.sigmoid(),
        initial_state=gdn["state"][1:2].clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    # Stock's side gets an exact norm.
    normed = reference.gated_rms_norm(
        *exact([core[0], gdn["gate"], gdn["norm_weight"]]), gdn["eps"]
    )
    sides = (prefill(gdn), gdn["state"][1]), (normed.to(half), state[0]), (truth, true_state[1])
    for ours, theirs, expected in zip(*sides, strict=True):
        assert ours.isfinite().all()
        ratio = (ours - expected).norm() / (theirs - expected).norm()
        print(f"error against stock's: {ratio:.2f}")
        assert ratio <= 1.25
