"""The settings under which a quantized model is left to vLLM, or refused where it has no kernel."""

import re
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model

from corex_ops.formats import dequantize
from corex_ops.support import AbsentGpu
from model_patches.checkpoints import write_config, write_random_checkpoint
from model_patches.engine.cpu_platform.detection import platform_if_needed
from model_patches.engine.quantization.planning import plan_of
from model_patches.engine.verdict import judge
from model_patches.log import logger
from model_patches.quantization.names import parts_of
from model_patches.quantization.plan import Plan
from model_patches.tools.doctor.findings import Findings
from model_patches.tools.doctor.model import check_model
from tests.engine.harness import dense_config
from tests.quantization.loading import (
    as_last_rank,
    engine_config,
    load,
    narrow_config,
    weights_held,
)
from tests.quantization.writers import (
    PROJECTIONS,
    awq,
    compressed_fp8_by_channel,
    fp8,
    gptq,
    lacked_for,
    modelopt_mixed,
    write_quantized,
)

pytestmark = pytest.mark.skipif(platform_if_needed() is None, reason="needs the CPU platform")


def folder_of(root, writer):
    return write_config(root, narrow_config(quantization_config=writer.section))


@pytest.mark.parametrize(
    ("writer", "options", "cause"),
    [
        (fp8(), {"enable_lora": True}, "LoRA may target"),
        (fp8(), {"load_format": "sharded_state"}, "weights in vLLM's layout"),
        (fp8(), {"linear_backend": "triton"}, "--linear-backend is triton"),
        (gptq().listing(desc_act=True), {}, "Nor can corex-ops run it: .*act-order"),
    ],
)
def test_refused_without_a_gpu(tmp_path, writer, options, cause):
    with pytest.raises(ValueError, match=cause):
        engine_config(folder_of(tmp_path, writer), dtype="bfloat16", **options)


@pytest.mark.parametrize(
    ("option", "value", "kinds"),
    [
        ("moe_backend", "marlin", {"experts"}),
        (
            "linear_backend",
            "marlin",
            {"in_proj_qkvz", "out_proj", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"},
        ),
    ],
)
def test_an_option_that_names_a_kernel_takes_only_its_modules(
    tmp_path, monkeypatch, option, value, kinds
):
    config = engine_config(folder_of(tmp_path, fp8().listing(ignored_layers=["in_proj_ba"])))
    setattr(config.kernel_config, option, value)
    assert not judge(config).reasons
    monkeypatch.setattr(config.device_config, "device", AbsentGpu(90))
    plan = plan_of(config)
    assert {owner.rpartition(".")[2] for owner in plan.left()} == kinds
    assert bool(plan.held("layers.0.mlp.experts")) != bool(plan.held("layers.1.self_attn.o_proj"))


@pytest.mark.parametrize(
    ("backend", "overrides", "formats"),
    [
        ("auto", {"nvfp4_w4a16": "humming"}, {"nvfp4"}),
        ("auto", {"fp8_w8a8": "cutlass", "mixed_precision": "marlin"}, {"fp8"}),
        ("marlin", {"fp8_w8a8": "auto"}, {"nvfp4"}),
    ],
)
def test_a_backend_for_one_format_takes_only_its_projections(tmp_path, backend, overrides, formats):
    config = engine_config(folder_of(tmp_path, modelopt_mixed(narrow_config())))
    config.kernel_config.linear_backend = backend
    config.kernel_config.linear_backend_per_quant = overrides
    plan = plan_of(config)
    assert {plan.stored(parts_of(owner)[0]).format for owner in plan.left()} == formats
    assert plan.held("layers.0.mlp.experts")


def test_a_rank_keeps_its_own_gates_beside_vllms_projections(tmp_path, worker, monkeypatch):
    """Twelve heads are a word and a half of AWQ's codes."""
    sizes = {"linear_num_value_heads": 24, "linear_num_key_heads": 8, "intermediate_size": 512}
    config = dense_config(num_hidden_layers=2, full_attention_interval=2, **sizes)
    source = write_random_checkpoint(tmp_path / "plain", config)
    writer = awq().listing(modules_to_not_convert=["visual"])
    folder, twin = write_quantized(source, tmp_path, writer, PROJECTIONS + r"|in_proj_[ab]$")
    kernel = mock.Mock(__name__="Marlin")  # Loading calls none of it.
    monkeypatch.setattr(auto_awq, "choose_mp_linear_kernel", lambda *_, **__: kernel)
    config = engine_config(folder, dtype="bfloat16", tensor_parallel_size=2)
    config.kernel_config.linear_backend = "marlin"
    with as_last_rank(config):
        model = initialize_model(vllm_config=config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    layer = model.model.layers[0].linear_attn
    assert hasattr(layer.in_proj_qkvz, "qweight")
    layer.in_proj_ba.quant_method.process_weights_after_loading(layer.in_proj_ba)
    name, plain = "model.layers.0.linear_attn.in_proj_ba.weight", load(twin, tensor_parallel_size=2)
    gates = dequantize(weights_held(model)[name], torch.float32)
    torch.testing.assert_close(gates, weights_held(plain)[name], rtol=2**-7, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gates_that_we_lack_and_vllm_copies_to_each_rank(tmp_path, monkeypatch, ranks):
    config = engine_config(folder_of(tmp_path, gptq()), tensor_parallel_size=ranks, dtype="half")
    monkeypatch.setattr(Plan, "left", lambda _: {"layers.0.linear_attn.in_proj_ba": "8 bits"})
    monkeypatch.setattr(qwen_gdn_linear_attn, "current_platform", mock.Mock(is_cuda=lambda: True))
    assert any("no rank may cut" in reason for reason in judge(config).reasons) == (ranks > 1)


def test_doctor_names_the_modules_that_a_gpu_leaves_to_vllm(tmp_path):
    folder = folder_of(tmp_path, lacked_for(compressed_fp8_by_channel(), r"re:.*\.experts\."))
    report = check_model(str(folder), 1, "auto", AbsentGpu(90), [], Findings())
    cause = "our kernels lack compressed-tensors with quantized outputs"
    assert report["in_part"] == [f"vLLM's kernels run 2 modules (experts): {cause}"]
    assert {row["path"] for row in report["paths"] if row["layer"] == "MoE block"} == {"vLLM"}


def foretold(folder):
    check_model(str(folder), 1, "auto", torch.device("cpu"), [], found := Findings())
    return found[0].problem


def test_the_refusal_of_a_variant_gives_the_cause_that_doctor_foretold(tmp_path):
    """On a GPU vLLM's kernels run those modules: see test_quantized_beside_stock."""
    folder = folder_of(tmp_path, lacked_for(compressed_fp8_by_channel(), "re:.*o_proj"))
    cause = foretold(folder).removeprefix("every layer stays vLLM's own: ")
    assert "quantized outputs" in cause
    with pytest.raises(ValueError, match=re.escape(cause)):
        engine_config(folder, dtype="bfloat16")


def test_the_engines_one_line_is_what_doctor_foretold(tmp_path, worker, monkeypatch):
    folder, lines = write_config(tmp_path, narrow_config(output_gate_type="sigmoid")), []
    monkeypatch.setattr(logger, "info", lambda text, *values: lines.append(text % values))
    model = load(folder, load_format="dummy")
    assert lines == [f"corex-ops: {foretold(folder)}"] and "output_gate_type" in lines[0]
    assert all(type(part).__module__.startswith("vllm.") for part in model.model.layers)
