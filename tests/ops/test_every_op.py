"""What holds for all ops alike."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map

import corex_ops
from corex_ops import reference
from corex_ops._old_torch import HAS_FAKES
from tests.ops.cases import every_op
from tests.tensors import Maker, assert_all_same, assert_close, exact, kernels_of

OPS = sorted(every_op(Maker("cpu", torch.float32), 1))
PER_TOKEN = {"x", "residual", "gate", "logits", "activated", "outputs", "qkv", "query", "key"}
PER_TOKEN |= {"value", "out", "source", "staging"}
each_op = pytest.mark.parametrize("name", OPS)


def tree_leaves(tree):
    """torch 2.1 has none."""
    return tree_flatten(tree)[0]


def changed_in_place(name, arguments):
    schema = getattr(torch.ops.corex, name).default._schema
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return {key: arguments[key] for key in written}


def run(name, arguments, ops=corex_ops, copy=torch.clone):
    """The op's outputs, then copies of the arguments that it changes, as it leaves them."""
    states = tree_map(copy, changed_in_place(name, arguments))
    out = getattr(ops, name)(**arguments | states)
    return tree_leaves([() if out is None else out, states])


def test_the_cases_cover_every_op():
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("corex::")}
    assert registered == {f"corex::{name}" for name in OPS}
    assert {n for n, value in vars(reference).items() if callable(value)} == {*OPS, "dequantize"}
    helpers = {"why_not", "QuantizedWeight", "pack_int4", "SamplingSettings", "pack_settings"}
    helpers.add("pack_nvfp4")
    assert set(corex_ops.__all__) - helpers == set(OPS)


@each_op
def test_matches_its_reference(device, name):
    arguments = every_op(Maker(device, torch.float32), 3)[name]
    wide = {key: exact(value) for key, value in arguments.items()}
    for actual, expected in zip(run(name, arguments), run(name, wide, reference), strict=True):
        assert_close(actual, expected, torch.float32)


@each_op
def test_opcheck(device, name):
    arguments = every_op(Maker(device, torch.bfloat16), 3)[name]
    results = torch.library.opcheck(getattr(torch.ops.corex, name).default, (), arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.skipif(not HAS_FAKES, reason="needs torch.compile")
def test_torch_compile_traces_every_op_in_one_process():
    torch.compiler.reset()
    for name, arguments in every_op(Maker("cpu", torch.float32), 3).items():
        torch.compile(getattr(corex_ops, name), fullgraph=True, backend="eager")(**arguments)


@each_op
def test_an_idle_rank(device, dtype, ops, name):
    arguments, *others = (every_op(Maker(device, dtype), tokens)[name] for tokens in (0, 1, 2))
    results, (ones, twos) = run(name, arguments, ops), (run(name, other) for other in others)
    states = tree_leaves(changed_in_place(name, arguments))
    outputs = len(results) - len(states)
    for out, one, two in zip(results[:outputs], ones, twos, strict=False):
        shape = tuple(a if a == b else 0 for a, b in zip(one.shape, two.shape, strict=True))
        assert (out.shape, out.dtype) == (shape, one.dtype)
    assert_all_same(results[outputs:], states)


@pytest.mark.gpu
@pytest.mark.profiled
def test_an_idle_rank_launches_nothing():
    def launches(tokens):
        cases = every_op(Maker("cuda", torch.bfloat16), tokens)
        del cases["sort_routes"]  # It has a size of zero to write for each expert.
        return kernels_of(lambda: [getattr(corex_ops, op)(**case) for op, case in cases.items()])

    assert not launches(0)
    for tuned in ("linear_kernel", "experts_up_kernel", "experts_down_kernel", "decode_kernel"):
        assert tuned in launches(2)


@each_op
def test_sums_in_arrival_order(device, name):
    arguments = every_op(Maker(device, torch.bfloat16), 7)[name]
    first = run(name, arguments)
    for _ in range(100):
        assert_all_same(run(name, arguments), first)


@pytest.mark.large
@each_op
def test_offsets_pass_two_to_the_31(device, name):
    arguments = every_op(Maker(device, torch.bfloat16), 3)[name]
    spread = dict(arguments)
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    for index, key in enumerate(sorted(PER_TOKEN & set(arguments))):
        value = arguments[key]
        view = storage.as_strided(value.shape, (2**30, *value.stride()[1:]), index * 2**16)
        spread[key] = view.copy_(value)
    compact = run(name, arguments)
    for actual, expected in zip(run(name, spread, copy=lambda x: x), compact, strict=True):
        assert_close(actual, expected, torch.bfloat16)


@pytest.mark.large
def test_offsets_pass_two_to_the_31_in_the_experts(device):
    arguments = every_op(Maker(device, torch.bfloat16), 3)["fused_moe"]
    arguments |= {key: arguments[key][:3] for key in ("router", "w13", "w2")} | {"top_k": 3}
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    spread = {
        key: storage.as_strided(w.shape, (2**30, *w.stride()[1:]), offset).copy_(w)
        for key, w, offset in (("w13", arguments["w13"], 0), ("w2", arguments["w2"], 2**16))
    }
    assert_all_same(run("fused_moe", arguments | spread), run("fused_moe", arguments))


@pytest.mark.overlapping
@each_op
def test_scratch_carried_over(device, name):
    """Scratch comes from torch's allocator, so each call inherits what the last one left."""
    cases = {
        tokens: every_op(Maker(device, torch.bfloat16), tokens)[name] for tokens in (8, 1, 2, 4)
    }
    fresh = {tokens: run(name, arguments) for tokens, arguments in cases.items()}
    order = (8, 1, 2, 4, 1)
    for tokens in order:
        assert_all_same(run(name, cases[tokens]), fresh[tokens])
    if device.type == "cuda":
        pool, replays = torch.cuda.graph_pool_handle(), {}
        for tokens, arguments in cases.items():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
                replays[tokens] = graph, run(name, arguments)
        for tokens in order:
            replays[tokens][0].replay()
            assert_all_same(replays[tokens][1], fresh[tokens])


@pytest.mark.gpu
@each_op
def test_references_run_under_graph_capture(name):
    arguments = every_op(Maker("cuda", torch.float32), 3)[name]
    eager = run(name, arguments, reference)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(name, arguments, reference)
    graph.replay()
    for actual, expected in zip(captured, eager, strict=True):
        assert_close(actual, expected, torch.float32)
