"""Each block on each of its paths: eagerly, under torch.compile and in a CUDA graph."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from corex_ops import _library, planner, reference, support
from corex_ops.planner import Matrix
from model_patches import blocks, flags, path_table, paths
from model_patches.blocks.projection import site_with
from model_patches.checkpoints import text_config
from model_patches.dispatch import table
from model_patches.sites import model_in_engine
from tests.blocks.layers import Decoder, causal_attention, random_model
from tests.ops.cases import moe_weights
from tests.tensors import Maker, assert_close, exact

DIRECT, GROUPED = "_USE_COREX_MOE_DIRECT_ROUTED", "_USE_COREX_BATCHED_GEMM"
NO_KERNEL = {DIRECT: False, GROUPED: False, "_USE_COREX_MOE_WEIGHT_GATHER": False}
ALL_OFF = {name: False for name in flags.FLAGS if name not in ("_USE_COREX", "_COREX_STRICT")}

# The flags that lead to each step and path.
MOE = {
    ("MoE block", "corex.fused_moe"): {},
    ("experts", table.DIRECT_ROUTED.name): {"_USE_IX_FUSED_MOE": False},
    ("sorting", "corex.sort_routes"): {DIRECT: False},
    ("sorting", "torch"): {DIRECT: False, "_USE_COREX_MOE_INDEX_COMBINE": False},
    ("experts", table.WEIGHT_GATHER.name): {DIRECT: False, GROUPED: False},
    ("experts", table.EVERY_EXPERT.name): NO_KERNEL | {"_USE_NAIVE_BATCHED_MOE": True},
    ("experts", table.EXPERT_LOOP.name): ALL_OFF,
}
PACKED = "_USE_COREX_GDN_PACKED_DECODE"
GDN = {
    ("GDN block", "corex.gdn_decode"): {},
    ("GDN decode", table.GDN_IN_PARTS.name): {PACKED: False},
    ("GDN decode", "torch"): ALL_OFF,
    ("GDN prefill", "corex.gdn_prefill"): {},
    ("GDN prefill", "corex.gdn_delta_rule"): {"_USE_COREX_GDN_GATED_NORM": False},
    ("GDN prefill", "torch"): ALL_OFF,
}
ATTENTION = {("q/k norm", "corex.qk_norm_rope"): {}, ("q/k norm", "torch"): ALL_OFF}
EVERY = MOE | GDN | ATTENTION


def each(cases):
    return pytest.mark.parametrize("path", cases, ids=": ".join)


def lead_to(path):
    for name, value in (EVERY[path] | {"_COREX_STRICT": True}).items():
        setattr(flags, name, value)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Case:
    """The block that has `path`, as a function of the tensors that `inputs` makes."""

    def __init__(self, path, device, dtype=torch.float32):
        decoder = Decoder(random_model("odd", device, dtype), sequences=6)
        self.path, self.device, self.dtype = path, device, dtype
        self.norm_weight, self.moe = decoder.model.norm.weight, decoder.moes[0]
        self.weights = {type(weights): weights for weights, _ in decoder.mixers}
        self.pools = next(state[:2] for _, state in decoder.mixers if state)

    def inputs(self, tokens):
        make = Maker(self.device, self.dtype)
        x, residual = (make(tokens, len(self.norm_weight)) for _ in range(2))
        if self.path not in GDN:
            return x, residual, make.ids(64, 3, tokens)
        pools = [make(*pool.shape, dtype=pool.dtype) for pool in self.pools]
        if self.path[0] != "GDN prefill":
            return x, residual, *pools, make.ints([5, -1, 0, 2][:tokens])
        batch = [5, 0], [0, 1, tokens]
        return x, residual, *pools, *map(make.ints, batch), make.ints([1, 0], torch.bool)

    def block(self, x, residual, *rest):
        norm = blocks.InputNorm(residual, self.norm_weight, 1e-6)
        if self.path in MOE:
            return blocks.moe_block(x, self.moe, norm)
        if self.path in GDN:
            state = blocks.GdnState(*rest)
            return *blocks.gdn_block(x, self.weights[blocks.GdnWeights], state, norm), *rest[:2]
        weights = self.weights[blocks.AttentionWeights]
        return blocks.attention_block(x, weights, rest[0], causal_attention([]), norm)


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, scale=4)


@each(MOE)
@pytest.mark.parametrize("tokens", [0, 1, 4])
def test_two_ranks_experts_add_up(device, path, tokens):
    lead_to(path)
    make = Maker(device, torch.float32)
    x, weights = make(tokens, 64), moe_weights(make, 64, 32, 37, 32)
    router, w13, w2, shared = weights.values()
    low = blocks.MoeWeights(router, w13[:19], w2[:19], 5, tuple(shared), first_expert=0)
    high = blocks.MoeWeights(router, w13[19:], w2[19:], 5, first_expert=19)
    total = blocks.moe_block(x, low)[0] + blocks.moe_block(x, high)[0]
    assert path in paths.taken
    assert_close(total, reference.fused_moe(*exact([x, *weights.values()]), 5, True))


@each(MOE)
@pytest.mark.parametrize("ranks", [{}, {"sum_ranks": lambda part: 2 * part}], ids=["one", "two"])
def test_the_moe_block_takes_the_next_norm(device, path, ranks):
    lead_to(path)
    case = Case(path, device)
    x, residual, _ = case.inputs(3)
    arguments = x, case.moe, blocks.InputNorm(residual, case.norm_weight, 1e-6)
    weight, apart = Maker(device, x.dtype)(x.shape[1]), blocks.moe_block(*arguments, **ranks)
    joined = blocks.moe_block(*arguments, **ranks, next_norm_weight=weight)
    assert_all_close(joined, reference.add_rms_norm(*exact([*apart, weight]), 1e-6))
    with pytest.raises(ValueError, match="next_norm_weight needs a norm"):
        blocks.moe_block(x, case.moe, next_norm_weight=weight)


@each(MOE)
def test_the_ranks_sum_may_take_the_next_norm(device, path):
    lead_to(path)
    case = Case(path, device)
    x, residual, _ = case.inputs(3)
    arguments = x, case.moe, blocks.InputNorm(residual, case.norm_weight, 1e-6)
    part, stream = blocks.moe_block(*arguments)
    ranks = {"sum_and_norm": lambda part, stream: (2 * part, -stream)}
    out, total = blocks.moe_block(*arguments, **ranks, next_norm_weight=case.norm_weight)
    assert torch.equal(out, 2 * part) and torch.equal(total, -stream)
    with pytest.raises(ValueError, match="sum_and_norm needs next_norm_weight"):
        blocks.moe_block(*arguments, **ranks)


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("tokens", [0, 1, 4, 40])
def test_the_dense_mlp(device, dtype, tokens, is_on):
    flags._USE_COREX_LINEAR, flags._COREX_STRICT = is_on, True
    make = Maker(device, dtype)
    x, norm = make(tokens, 96), blocks.InputNorm(make(tokens, 96), make(96, scale=0.2), 1e-6)
    weights = blocks.MlpWeights(make.matrix(320, 96), make.matrix(96, 160))
    normed, total = reference.add_rms_norm(*exact([x, *norm]))
    gate, up = (normed @ exact(weights.gate_up).T).chunk(2, dim=1)
    expected = (F.silu(gate) * up) @ exact(weights.down).T, total
    for block in (
        blocks.mlp_block,
        torch.compile(blocks.mlp_block, fullgraph=True, backend="aot_eager"),
    ):
        assert_all_close(block(x, weights, norm), expected)
    ours = ("gate and up", "corex.linear") if tokens <= 4 else ("activation", "corex.silu_gate")
    if tokens > 4 and support.has_vector_kernels(device):
        is_tiled = tokens <= site_with(x, [weights.gate_up], gated=True).switches.most_gemm
        ours = ("gate and up", table.TILED_GATED.name) if is_tiled else ours
    assert (ours in paths.taken) == is_on


@each(MOE)
@pytest.mark.parametrize("tokens", [0, 1, 4])
def test_each_moe_path_gives_the_blocks_result(device, dtype, path, tokens):
    lead_to(path)
    make = Maker(device, dtype)
    x, weights = make(tokens, 64), moe_weights(make, 64, 32, 37, 32)
    # Logits that every dtype holds exactly, so that every path picks the same experts.
    weights["router"] = torch.eye(37, 64, device=device, dtype=dtype)
    out, _ = blocks.moe_block(x, blocks.MoeWeights(**weights, top_k=5))
    assert_close(out, reference.fused_moe(exact(x), *exact(list(weights.values())), 5, True))
    assert paths.taken[path] == 1


@each(EVERY)
def test_compiles_whole_and_not_on_every_call(device, path):
    lead_to(path)
    case, counter = Case(path, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(case.block, backend=counter, fullgraph=True)
    for tokens in (3, 3, 2, 4, 3):
        assert_all_close(compiled(*case.inputs(tokens)), case.block(*case.inputs(tokens)))
    assert counter.frame_count <= 2, "once for the first size, and once for any size"
    assert paths.taken[path] == 5 + counter.frame_count


@each([("MoE block", "corex.fused_moe"), ("GDN prefill", "torch")])
def test_prompts_of_any_length_share_a_graph(device, path):
    lead_to(path)
    case, counter = Case(path, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(case.block, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (43, 50, 64):
        assert_all_close(compiled(*case.inputs(tokens)), case.block(*case.inputs(tokens)))
    assert counter.frame_count == 1


def test_compiles_with_inductor(device):
    case = Case(("GDN block", "corex.gdn_decode"), device)
    compiled = torch.compile(case.block, fullgraph=True)
    assert_all_close(compiled(*case.inputs(3)), case.block(*case.inputs(3)))


def test_a_compiled_block_follows_its_flags(device):
    case = Case(("MoE block", "corex.fused_moe"), device)
    compiled = torch.compile(case.block, backend="aot_eager", fullgraph=True)
    for is_on in (True, False, True):
        flags._USE_IX_FUSED_MOE = is_on
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(*case.inputs(2))
        assert ("corex::norm_fused_moe" in {e.key for e in profile.key_averages()}) == is_on


def test_a_compiled_fallback_is_reported_and_strict_mode_still_raises(device):
    case = Case(("MoE block", "corex.fused_moe"), device, torch.float64)
    compiled = torch.compile(case.block, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*case.inputs(2)), case.block(*case.inputs(2)))
    assert any("float64" in reason for reason in paths._reported)
    flags._COREX_STRICT = True
    with pytest.raises(RuntimeError, match=r"not torch\.float64\. VLLM_COREX_STRICT=1"):
        compiled(*case.inputs(2))


def test_asking_the_planner_is_not_traced():
    gpu, experts = support.AbsentGpu(90), (Matrix((8, 128, 64)), Matrix((8, 64, 64)))

    @torch.compile(backend="eager", fullgraph=True)
    def is_fused(x):
        switches = planner.switches(gpu, torch.bfloat16, experts, top_k=2)
        site = table.Site(gpu, torch.bfloat16, x.shape[0], switches=switches)
        return x + (paths.choose("MoE block", site) == table.DIRECT_MOE)

    assert [is_fused(torch.zeros(tokens))[0] for tokens in (2, 8, 9)] == [1, 1, 0]


@pytest.mark.gpu
@each(EVERY)
def test_runs_under_graph_capture(path):
    lead_to(path)
    case = Case(path, "cuda")
    expected, inputs = case.block(*case.inputs(3)), case.inputs(3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = case.block(*inputs)
    graph.replay()
    assert_all_close(actual, expected)


@pytest.mark.parametrize(
    ("isa", "products", "dtype", "tokens", "path"),
    [
        ("portable", (), torch.bfloat16, 4, table.DIRECT_MOE.name),
        ("portable", (), torch.bfloat16, 64, table.GROUPED_GEMM.name),
        ("portable", (), torch.bfloat16, 65, table.EXPERT_LOOP.name),
        ("portable", (), torch.float16, 5, table.EXPERT_LOOP.name),
        ("avx2", (), torch.bfloat16, 10**6, table.GROUPED_MOE.name),
        ("avx2", (), torch.float32, 2049, table.EXPERT_LOOP.name),
        ("avx512", ("amx_bf16",), torch.bfloat16, 384, table.GROUPED_MOE.name),
        ("avx512", ("amx_bf16",), torch.bfloat16, 385, table.EXPERT_LOOP.name),
        ("avx512", ("amx_bf16",), torch.float16, 385, table.GROUPED_MOE.name),
    ],
)
def test_on_the_cpu_large_groups_go_to_the_librarys_gemm(
    monkeypatch, isa, products, dtype, tokens, path
):
    monkeypatch.setattr(_library, "INSTRUCTION_SET", isa)
    monkeypatch.setattr(planner, "CPU_FEATURES", products)
    model = model_in_engine(text_config("35B-A3B"), 1, torch.device("cpu"), dtype)
    choices = list(path_table.choices(model, tokens))
    assert path in {choice.path.name for choice in choices}
    assert not any(miss.is_fallback for choice in choices for miss in choice.passed)
