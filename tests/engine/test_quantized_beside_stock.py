"""On a GPU in bf16, stock vLLM and our layers load the same quantized checkpoints."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest
import torch

from corex_ops.support import chip_of
from model_patches.checkpoints import text_config, write_random_checkpoint
from model_patches.dispatch import table
from tests.engine.harness import BATCH_PROBE, Truth, run_engine, sequences
from tests.engine.variants import copy_with, weights_of, write_adapter, write_drafter
from tests.quantization import writers

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

NEW = 48
BATCHES = [sequences(*[96] * size, seed=seed) for seed, size in enumerate([1, 1, 4, 16, 24])]
SCORES = [("score", {"sequences": batch, "new": NEW}) for batch in BATCHES]
# Unrelated models differ by over 2, so below this an engine has read the layout rightly.
SAME_MODEL = 0.5
CACHE_SCALES = {"k": 2**-5, "v": 2**-6}
FORMATS = {
    "fp8": "fp8",
    "fp8 with its cache": "fp8",
    "gptq": "int4",
    "awq": "int4",
    "compressed": "int4",
    "fp8 rows": "fp8",
    "nvfp4": "nvfp4",
}


class Run(NamedTuple):
    results: list
    ops: set
    log: str
    truth: Truth

    def error(self):
        pairs = zip(BATCHES, self.results, strict=False)
        return torch.cat([self.truth.of_scores(*pair) for pair in pairs]).mean().item()


@cache
def adapted(twin, root):
    """An adapter, the model that it makes, and the two that only one part of it would make."""
    (root := root / f"lora on {twin.name}").mkdir()
    targets = "gate_proj", "up_proj", "down_proj", "shared_expert.up_proj", "in_proj_qkv", "o_proj"
    adapter, merged = write_adapter(twin, root, targets)
    before, parts = weights_of(twin), []
    for of_experts in True, False:
        undone = {name: t for name, t in before.items() if (".experts." in name) != of_experts}
        parts.append(copy_with(twin, root / str(of_experts), weights_of(merged) | undone))
    return adapter, merged, *parts


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("quantized")


@pytest.fixture(scope="module")
def runs(root, tmp_path_factory, request):
    """Starts the engines that the selected tests name, all at once: most of it is host time."""
    sizes = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    sizes |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    config = text_config("tiny", **sizes)
    plain = write_random_checkpoint(root / "plain", config, dtype=torch.bfloat16)

    def write(writer, source=plain, **more):
        return writers.write_quantized(source, tmp_path_factory.mktemp("format"), writer, **more)

    gates = {"modules_to_not_convert": [f"linear_attn.in_proj_{part}" for part in "ab"]}
    by_layer = [f"model.layers.{n}.{m}" for n in range(3) for m in gates["modules_to_not_convert"]]
    fp8 = writers.fp8().listing(modules_to_not_convert=["lm_head", *by_layer])
    with_cache = writers.compressed_fp8().listing(kv_cache_scheme=writers.FP8_CACHE)
    scales = {
        f"model.layers.3.self_attn.{kind}_scale": torch.tensor([scale])
        for kind, scale in CACHE_SCALES.items()
    }
    # Not every install has Marlin's kernels. Triton's take GPTQ and AWQ only under this method,
    # which needs the unquantized gates listed.
    triton, wna16 = {"moe_backend": "triton"}, {"quantization": "moe_wna16"}
    # name: the checkpoint and its twin, and stock's options
    pairs = {
        "fp8": (write(fp8), triton),
        "fp8 with its cache": (write(with_cache, extra=scales), triton),
        "gptq": (
            write(writers.gptq(128).listing(dynamic={"-:.*in_proj_[ab]": {}})),
            triton | wna16,
        ),
        "awq": (write(writers.awq(128).listing(**gates)), triton | wna16),
        "compressed": (write(writers.compressed(64, symmetric=False)), triton),
        "fp8 rows": (write(writers.compressed_fp8_by_channel()), triton),
        "nvfp4": (write(writers.modelopt_nvfp4(is_alike=True)), {"moe_backend": "marlin"}),
    }
    scored = [*SCORES, ("cache_scales", {})]
    cases = {name: (folders, scored, {}) for name, (folders, _) in pairs.items()}
    for name, (folders, options) in pairs.items():
        cases[f"stock {name}"] = folders, scored, options | {"side": "stock", "enforce_eager": True}
    for name in "fp8 with its cache", "stock fp8 with its cache":
        cases[name][2]["kv_cache_dtype"] = "fp8"
    nvidia = write(writers.modelopt_mixed(config, is_alike=True), modules=writers.WITH_HEAD)
    cases["their experts"] = nvidia, SCORES, {"moe_backend": "marlin"}
    cases["their projections"] = nvidia, SCORES, {"linear_backend": "marlin"}
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    drafting |= {"enable_trace_replay": False, "disable_log_stats": False, "engine": BATCH_PROBE}
    cases["mtp"] = (
        write(fp8, write_drafter(plain, root / "drafter")),
        [("answers", {"prompts": sequences(150, 20, 5), "new": 120}), ("drafts", {})],
        drafting | {"max_num_seqs": 4},
    )
    lora = triton | {"enable_lora": True, "max_lora_rank": 8, "engine": BATCH_PROBE}
    for name, (folder, twin), options in (
        ("lora", pairs["fp8"][0], lora),
        ("lora at load", (plain, plain), lora | {"quantization": "fp8"}),
    ):
        adapters = [str(adapted(twin, root)[0])] * 6 + [None] * 6
        call = "answers", {"prompts": sequences(*[40] * 12), "new": NEW, "adapters": adapters}
        cases[name] = (folder, twin), [call], options
    tests = (item for item in request.session.items if item.path == request.path)
    named = {value for item in tests for value in item.callspec.params.values()}
    cases = {name: case for name, case in cases.items() if name in named}
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = {
            name: pool.submit(run_engine, folder, calls, **options)
            for name, ((folder, _), calls, options) in cases.items()
        }
        truth_of = cache(Truth)

        def finished(name):
            results, (ops,), log = futures[name].result()
            return Run(results, ops, log, truth_of(cases[name][0][1]))

        yield finished


@pytest.mark.parametrize(("name", "kind"), FORMATS.items())
def test_our_kernels_run_the_checkpoint(runs, name, kind):
    expected = [table.STREAMED_LINEAR, table.TILED_LINEAR, table.DIRECT_MOE, table.GROUPED_MOE]
    if kind == "fp8" and chip_of(torch.device("cuda")).code_arch >= 89:
        expected += table.FP8_LINEAR, table.FP8_MOE
    assert runs(name).error() < SAME_MODEL
    assert runs(name).ops >= {f"{path.name} [{kind}]" for path in expected}


@pytest.mark.parametrize(("name", "other"), [(name, f"stock {name}") for name in FORMATS])
def test_as_close_to_the_plain_twin_as_stock_is(runs, name, other):
    ours, stock = runs(name).error(), runs(other).error()
    print(f"{name}: the mean error is {ours:.4f}, and stock's {stock:.4f}")
    assert not runs(other).ops and stock < SAME_MODEL
    assert ours <= 1.25 * stock


@pytest.mark.parametrize("name", ["fp8 with its cache"])
def test_an_fp8_cache_has_the_checkpoints_scales(runs, name):
    assert runs(name).results[-1] == [["fp8", *CACHE_SCALES.values()]]


@pytest.mark.parametrize(
    ("name", "option", "ours", "theirs"),
    [
        ("their experts", "--moe-backend", "corex.linear [fp8]", "moe"),
        ("their projections", "--linear-backend", "corex.fused_moe [nvfp4]", "linear"),
    ],
)
def test_an_option_that_names_a_kernel_takes_only_its_modules(runs, name, option, ours, theirs):
    run = runs(name)
    (line,) = (line for line in run.log.splitlines() if "vLLM's kernels run" in line)
    assert f"{option} is marlin" in line
    assert ours in run.ops and run.error() < SAME_MODEL
    assert not [op for op in run.ops if theirs in op and "[" in op]


@pytest.mark.parametrize("name", ["lora", "lora at load"])
def test_lora_takes_only_the_quantized_experts(runs, root, name):
    (answers,), ops, log, base = runs(name)
    (line,) = (line for line in log.splitlines() if "vLLM's kernels run" in line)
    assert "4 modules (experts): LoRA may target them" in line
    assert ops >= {"corex.linear [fp8]", "corex.gdn_replay"}
    merged, *others = map(Truth, adapted(base.folder, root)[1:])
    error, *farther = (truth.of_answers(answers[:6]).mean() for truth in (merged, base, *others))
    assert error < min(SAME_MODEL, *farther)
    error, farther = (truth.of_answers(answers[6:]).mean() for truth in (base, merged))
    assert error < min(SAME_MODEL, farther)


@pytest.mark.parametrize("name", ["mtp"])
def test_a_quantized_drafter(runs, name):
    (answers, (drafted, accepted)), ops, log, truth = runs(name)
    assert "the MTP drafter runs on our layers" in log
    assert ops >= {"corex.gdn_replay", "corex.fused_moe [fp8]"}
    assert 20 < accepted < drafted - 20
    assert truth.of_answers(answers).mean() < 0.1  # `corex-ops verify`'s limit in half precision
