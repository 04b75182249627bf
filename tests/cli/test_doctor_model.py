"""What `corex-ops doctor --model` reports."""

import json
import re

import pytest
import torch

from corex_ops import support
from model_patches import checkpoints, flags
from model_patches.shapes import weight_shapes
from model_patches.tools.cli.main import main
from model_patches.tools.doctor import config as configs
from model_patches.tools.doctor.findings import Findings
from model_patches.tools.doctor.model import check_model

CPU = torch.device("cpu")
W13, W2 = (f"mlp.experts.routed_experts.{name}_weight" for name in ("w13", "w2"))
FLAT = checkpoints.text_config("35B-A3B")
NESTED = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": {name: value for name, value in FLAT.items() if name != "architectures"},
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
ACT_ORDER = {"quantization_config": GPTQ | {"desc_act": True}}


def check(model, ranks=1, device=CPU, dtype="auto"):
    findings = Findings()
    return check_model(str(model), ranks, dtype, device, [], findings), findings


def faults(findings):
    return " ".join(f"{f.problem}. {f.remedy}" for f in findings if f.level == "fault")


def paths_at(report, tokens):
    return {row["layer"]: row for row in report["paths"] if row["tokens"] == tokens}


@pytest.fixture
def write(tmp_path):
    def write(config, encoding="utf-8", newline="\n"):
        text = config if isinstance(config, str) else json.dumps(config, indent=2)
        (tmp_path / "config.json").write_bytes(text.replace("\n", newline).encode(encoding))
        return tmp_path

    return write


@pytest.fixture
def hopper():
    return support.AbsentGpu(90)


@pytest.mark.parametrize("config", [FLAT, NESTED, NESTED["text_config"]])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "file"), [("\n", ""), ("\r\n", "config.json")])
def test_configurations_as_people_have_them(write, config, encoding, newline, file):
    report, findings = check(write(config, encoding, newline) / file, ranks=4)
    assert not faults(findings)
    assert report["weight_shapes"][W13] == (256, 256, 2048)
    assert report["weight_shapes"][W2] == (256, 2048, 128)
    assert report["layers"] == {"linear_attention": 30, "full_attention": 10}
    assert {row["tokens"] for row in report["paths"]} == {1, 16, 2048}


@pytest.mark.parametrize("name", ["35B-A3B", "qwen3.5-35b-a3b", "Qwen/Qwen3.5-35B-A3B"])
def test_a_published_name_needs_no_network(name):
    assert check(name)[0]["weight_shapes"][W13] == (256, 1024, 2048)


def test_a_hub_name_is_read_from_the_cache(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    repository = tmp_path / "models--someone--tuned"
    for path, text in (
        ("refs/main", "abc"),
        ("snapshots/abc/config.json", json.dumps(FLAT | {"num_experts": 64})),
    ):
        (repository / path).parent.mkdir(parents=True)
        (repository / path).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert check("someone/tuned")[0]["weight_shapes"][W13][0] == 64
    assert "the hub did not give" in faults(check("someone/other")[1])


def test_entries_that_are_left_out_have_transformers_defaults(write):
    defaults = pytest.importorskip("transformers").Qwen3_5MoeTextConfig().to_dict()
    report, findings = check(write({"model_type": "qwen3_5_moe_text"}))
    assert report["weight_shapes"] == weight_shapes(defaults, 1)
    assert all(name in findings[0].problem for name in configs.SIZE_ENTRIES)


def test_a_dense_model(write):
    defaults = pytest.importorskip("transformers").Qwen3_5TextConfig().to_dict()
    report, _ = check(write({"model_type": "qwen3_5", "text_config": {}}))
    assert report["weight_shapes"] == weight_shapes(defaults, 1)
    assert report["weight_shapes"]["mlp.down_proj.weight"] == (4096, 12288)
    assert {row["layer"] for row in report["paths"]} >= {"gate and up", "GDN prefill"}


def test_batch_invariance_with_a_flag_off_is_a_fault(write, monkeypatch, capsys):
    monkeypatch.setattr(flags, "_BATCH_INVARIANT", True)
    monkeypatch.setattr(flags, "_USE_IX_FUSED_MOE", False)
    assert main(["doctor", "--model", str(write(FLAT))]) == 1
    assert "for MoE block, but VLLM_USE_IX_FUSED_MOE is off" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM is another architecture"),
        (FLAT | {"architectures": ["Qwen3NextForCausalLM"]}, "another architecture"),
        (FLAT | ACT_ORDER, "gptq with act-order"),
        (NESTED | {"quantization_config": {"quant_algo": "NVFP4"}}, "method NVFP4"),
        (NESTED | {"text_config": FLAT | ACT_ORDER}, "gptq with act-order"),
        (FLAT | {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (FLAT | {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        (FLAT | {"shared_expert_intermediate_size": 0}, "no shared expert"),
    ],
)
def test_a_model_that_stays_on_vllm_is_no_fault(write, config, cause, capsys):
    assert main(["doctor", "--model", str(write(config))]) == 0
    assert re.search(f"every layer stays vLLM's own: .*{re.escape(cause)}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"hidden_size": ', "is not JSON"),
        ("", "is not JSON"),
        ("[1]", "does not hold"),
        ({"text_config": 3}, "does not hold"),
        ({}, "no architectures"),
        (FLAT | {"hidden_size": "2048"}, "hidden_size is '2048'"),
        (FLAT | {"num_experts": None}, "num_experts is None"),
        (FLAT | {"full_attention_interval": 0}, "full_attention_interval is 0"),
        (FLAT | {"num_experts": 4}, "num_experts_per_tok is 8"),
        (FLAT | {"linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        (FLAT | {"layer_types": ["full_attention"]}, "layer_types must list 40"),
        (FLAT | {"rope_parameters": 3}, "rope_parameters is 3"),
    ],
)
def test_a_damaged_configuration_is_a_fault(write, config, cause):
    assert cause in faults(check(write(config))[1])


def test_a_model_that_is_not_there_is_a_fault(tmp_path):
    assert "config.json: No such file" in faults(check(tmp_path)[1])
    for name in (tmp_path / "missing", "36B", ""):
        assert "no folder, file or size" in faults(check(name)[1])


def test_ranks_that_do_not_divide_are_named_with_those_that_do(capsys):
    assert main(["doctor", "--model", "35B-A3B", "--tp", "3"]) == 1
    text = capsys.readouterr().out
    assert "num_attention_heads is 16" in text and "Use one of 1, 2, 4, 8, 16\n" in text
    assert main(["doctor", "--tp", "2"]) == 2


def test_ranks_whose_parts_straddle_quantized_blocks_are_named(write):
    for width, ranks, straddles in ((512, 8, False), (768, 4, True)):
        findings = check(write(FLAT | FP8 | {"moe_intermediate_size": width}), ranks)[1]
        assert any("(experts) are dequantized" in each.problem for each in findings) == straddles
        assert any("--enable-expert-parallel" in each.remedy for each in findings) == straddles


@pytest.mark.parametrize(
    ("size", "projections", "experts"),
    [("35B-A3B-FP8", " [fp8]", " [fp8]"), ("35B-A3B-GPTQ-Int4", "", " [int4]")],
)
def test_paths_name_the_formats(hopper, size, projections, experts):
    report, findings = check(size, device=hopper)
    assert not findings
    assert paths_at(report, 1)["projections"]["path"] == f"corex.linear{projections}"
    assert paths_at(report, 1)["MoE block"]["path"] == f"corex.fused_moe{experts}"
    assert paths_at(report, 1)["LM head"]["path"] == "corex.linear"


def test_the_tensors_in_the_files_overrule_the_lists(tmp_path, write):
    experts_only = checkpoints.text_config("35B-A3B-GPTQ-Int4")["quantization_config"]
    config = checkpoints.text_config("tiny", moe_intermediate_size=128)
    checkpoints.write_random_checkpoint(tmp_path, config | {"quantization_config": experts_only})
    (tmp_path / "damaged.safetensors").write_bytes(b"version https://git-lfs")
    paths = paths_at(check(write(config | {"quantization_config": GPTQ}))[0], 1)
    assert paths["projections"]["path"] == "corex.linear"
    assert paths["MoE block"]["path"] == "corex.fused_moe [int4]"


def test_batch_invariance_has_one_path_or_is_a_fault(hopper, monkeypatch):
    monkeypatch.setattr(flags, "_BATCH_INVARIANT", True)
    report, findings = check("35B-A3B", device=hopper)
    assert not findings
    for tokens in 1, 16, 2048:
        assert paths_at(report, tokens)["MoE block"]["path"] == "corex.fused_moe, invariant"
    monkeypatch.setattr(flags, "_USE_COREX_LINEAR", False)
    (fault,) = check("35B-A3B", device=hopper)[1]
    assert "VLLM_USE_COREX_LINEAR is off" in fault.problem


def test_paths_on_a_gpu(hopper):
    report, findings = check("35B-A3B", device=hopper)
    assert not findings
    assert paths_at(report, 1)["MoE block"]["path"] == "corex.fused_moe"
    for tokens in 16, 2048:
        block = paths_at(report, tokens)["MoE block"]
        assert block["path"] == "corex.fused_moe, grouped"
        assert block["passed_over"][0]["reason"] == "over 8 tokens"
    assert paths_at(report, 2048)["GDN prefill"]["path"] == "corex.gdn_prefill"
    in_float32 = check("35B-A3B", device=hopper, dtype="float32")[0]
    assert paths_at(in_float32, 2048)["experts"]["path"] == "vLLM"
    assert paths_at(in_float32, 2048)["GDN prefill"]["path"].startswith("corex.")
    on_four_ranks = check("35B-A3B", 4, hopper)[0]
    assert paths_at(on_four_ranks, 1)["MoE block"]["path"] == "corex.fused_moe"


def test_a_fallback_is_a_fault_only_in_strict_mode(hopper, write, monkeypatch):
    folder = write(FLAT | {"num_experts": 1 << 20})
    findings = check(folder, device=hopper)[1]
    assert not faults(findings) and "at most" in findings[0].problem
    monkeypatch.setattr(flags, "_COREX_STRICT", True)
    assert "MoE block falls back" in faults(check(folder, device=hopper)[1])


@pytest.mark.engine
@pytest.mark.skipif(torch.cuda.is_available(), reason="two ranks would need two GPUs")
def test_shapes_and_paths_are_those_of_a_two_rank_engine(tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.setenv("VLLM_USE_COREX_GDN_REPLAY", "1")  # as the engine has it
    from tests.engine.harness import run_engine

    # One KV head, which both ranks then hold, and a vocabulary that needs padding.
    config = checkpoints.text_config(
        "tiny", num_key_value_heads=1, vocab_size=509, shared_expert_intermediate_size=96
    )
    folder = checkpoints.write_config(tmp_path / "model", config)
    options = {"load_format": "dummy", "tensor_parallel_size": 2, "max_model_len": 256}
    (ranks,), _, log = run_engine(folder, [("shapes", {})], max_num_seqs=2, **options)
    report, _ = check(folder, ranks=2)
    assert len(ranks) == 2
    for shapes in ranks:
        short = {(re.sub(r"^model\.(layers\.\d+\.)?", "", k), tuple(v)) for k, v in shapes.items()}
        assert short == set(report["weight_shapes"].items())
    for row in report["paths"]:
        assert re.search(rf"{row['layer']} +\S+ +{re.escape(row['path'])}", log)
