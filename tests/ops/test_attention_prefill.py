"""The one op for the attention of any batch, beside the four that it stands for."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import corex_ops
from tests.ops.paged import CACHE_LAYOUTS, FP8_OR_NOT, FP8_TYPES
from tests.ops.test_attention_decode import CACHES, decode_step, in_float64, in_steps
from tests.tensors import DTYPES, Maker, assert_all_same, assert_close, assert_same_bits, kernels_of


def prompts(make, counts, contexts, decode_queries=1, **options):
    lengths = list(map(sum, zip(counts, contexts, strict=True)))
    batch, step = decode_step(make, lengths, counts=counts, **options)
    step["query_weight"] += 1  # Even weights would hide a misplaced value.
    return batch, step | {"decode_queries": decode_queries}


def attend(step, ops=corex_ops):
    out = step["query"].new_full(step["query"].shape, math.nan)
    ops.attention_prefill(out, **step)
    return out


def assert_as_its_steps_and_float64(make_step):
    (batch, fused), (_, stepped) = make_step(), make_step()
    out = attend(fused)
    assert_close(out, in_float64(batch, fused), scale=2)
    assert_same_bits(out, in_steps(stepped))
    assert_all_same(map(fused.get, CACHES), map(stepped.get, CACHES))


@given(
    st.lists(st.tuples(st.integers(0, 5) | st.integers(0, 70), st.integers(0, 300)), max_size=3),
    st.tuples(st.integers(1, 70), st.integers(0, 700)),
    st.sampled_from([(40, 16), (128, 32), (256, 16), (256, 64)]),
    st.sampled_from([1, 6, 8]),
    st.sampled_from([1, 4]),
    st.just("interleaved") | CACHE_LAYOUTS,
    DTYPES,
    FP8_OR_NOT,
)
@example([(4, 1086)], (150, 0), (256, 64), 8, 4, "interleaved", torch.bfloat16, None)
@example([], (33, 900), (128, 32), 6, 1, "interleaved", torch.float16, None)
def test_attention_prefill(device, others, first, sizes, group, drafts, layout, dtype, fp8):
    counts, contexts = map(list, zip(first, *others, strict=True))
    options = {"size": sizes[0], "rotated": sizes[1], "group": group, "fp8": fp8, "layout": layout}
    assert_as_its_steps_and_float64(
        lambda: prompts(Maker(device, dtype, "padded"), counts, contexts, drafts, **options)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, *FP8_TYPES])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_whole_and_split_tiles_beside_drafts(fp8, dtype):
    options = {"size": 256, "rotated": 64, "group": 8, "block_size": 1088, "fp8": fp8}
    assert_as_its_steps_and_float64(
        lambda: prompts(Maker("cuda", dtype), [4, 1150, 40], [900, 5000, 0], 4, **options)
    )


@pytest.mark.parametrize("padded_slots", [0, 9])
def test_the_padding_of_a_piecewise_graph(device, ops, padded_slots):
    batch, step = prompts(Maker(device, torch.bfloat16), [1, 20], [70, 3], size=256)
    expected = in_float64(batch, step)
    for name, filler in {"query": math.nan, "key": math.nan, "value": math.nan, "gate": 1}.items():
        step[name] = F.pad(step[name], (0, 0, 0, 0, 0, 9), value=filler)
    step["slots"] = F.pad(step["slots"], (0, padded_slots), value=-1)
    step["positions"] = F.pad(step["positions"], (0, 9))
    out = attend(step, ops)
    assert_close(out[:21], expected, scale=2)
    assert not out[21:].any()


def test_a_decode_reads_the_block_that_a_prompt_beside_it_writes(device):
    def arguments():
        options = {"size": 256, "block_size": 16, "tables": [[0, 1], [0, 2]]}
        return prompts(Maker(device, torch.bfloat16), [1, 20], [16, 0], **options)[1]

    assert_same_bits(attend(arguments()), in_steps(arguments()))


def test_an_output_with_gaps(device):
    _, step = prompts(Maker(device, torch.bfloat16), [20], [9], size=128)
    expected = attend(step)
    wider = expected.new_zeros((*expected.shape[:2], 256))
    corex_ops.attention_prefill(wider[..., :128], **step)
    assert_close(wider[..., :128], expected)
    assert not wider[..., 128:].any()


def test_more_slots_than_tokens(device):
    _, step = prompts(Maker(device, torch.float32), [3], [0])
    with pytest.raises(ValueError, match="slots has 6 entries; expected at most T=3"):
        attend(step | {"slots": step["slots"].repeat(2)})


@pytest.mark.gpu
@pytest.mark.profiled
def test_no_portable_kernel_runs():
    _, step = prompts(Maker("cuda", torch.bfloat16), [1, 40], [70, 5], size=256)
    names = kernels_of(lambda: attend(step))
    assert "run_tasks" not in names and "cache_new_tokens_kernel" in names
