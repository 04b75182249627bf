"""What each rank holds of a quantized checkpoint equals what it holds of the plain twin."""

import json
import re

import pytest
import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.utils import initialize_model

from corex_ops.formats import dequantize
from model_patches.checkpoints import write_config, write_random_checkpoint
from model_patches.engine.quantization.methods import CorexExpertsMethod, CorexLinearMethod
from model_patches.log import logger
from model_patches.quantization import layouts
from model_patches.quantization.stored import CheckpointError
from tests.engine.harness import dense_config
from tests.engine.variants import copy_with, weights_of, write_drafter
from tests.quantization.loading import (
    as_last_rank,
    assert_same_weights,
    engine_config,
    load,
    load_drafter,
    narrow_config,
    quantized_modules,
    weights_held,
)
from tests.quantization.writers import (
    EXPERTS,
    FP8_CACHE,
    GATES,
    PROJECTIONS,
    WITH_HEAD,
    auto_round,
    awq,
    compressed,
    compressed_fp8,
    compressed_fp8_by_channel,
    compressed_mixed,
    compressed_nvfp4,
    fp8,
    fp8_by_channel,
    gptq,
    modelopt_blocks,
    modelopt_mixed,
    modelopt_nvfp4,
    static_fp8,
    write_quantized,
)

pytestmark = pytest.mark.usefixtures("worker")

WRITERS = {
    "fp8": fp8(),
    "gptq": gptq(),
    "gptq_zeros_64": gptq(64, symmetric=False),
    "gptq_v2_zeros_32": gptq(32, symmetric=False, version="gptq_v2"),
    "awq": awq(),
    "compressed_fp8": compressed_fp8(),
    "compressed_32": compressed(32),
    "compressed_zeros_64": compressed(64, symmetric=False),
    "fp8_tensor": static_fp8(),
    "fp8_rows": compressed_fp8_by_channel(),
    "fp8_unnamed_rows": fp8_by_channel(),
    "nvfp4": modelopt_nvfp4(),
    "compressed_nvfp4": compressed_nvfp4(),
    "auto_round": auto_round(gptq(), "auto_round:auto_gptq"),
    "auto_round_awq": auto_round(awq(64), "auto_round:auto_awq"),
}
NVIDIA = modelopt_mixed(narrow_config())
MIXERS = {"in_proj_qkvz", "out_proj", "qkv_proj", "o_proj"}
MLP = {"gate_up_proj", "down_proj"}
EVERYTHING = MIXERS | MLP | {"routed_experts"}
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


def writers(*names):
    return pytest.mark.parametrize("writer", [WRITERS[name] for name in names], ids=names)


@pytest.fixture
def lines(monkeypatch):
    found = []
    monkeypatch.setattr(logger, "info", lambda text, *values: found.append(text % values))
    return found


def load_checked(folders, **options):
    model, twin = (load(folder, **options) for folder in folders)
    assert_same_weights(model, twin)
    return model


@writers(*WRITERS)
def test_each_format_is_held_once_and_no_larger_than_stored(source, tmp_path, writer):
    folders = write_quantized(source(), tmp_path, writer)
    assert quantized_modules(load_checked(folders)) == EVERYTHING
    held = sum(
        tensor.untyped_storage().nbytes()
        for module in load(folders[0], dtype="bfloat16").modules()
        if isinstance(getattr(module, "quant_method", None), CorexLinearMethod | CorexExpertsMethod)
        for tensor in (*module.parameters(), *module.buffers(), *vars(module).values())
        if isinstance(tensor, torch.Tensor)
    )
    tensors = weights_of(folders[0]).items()
    stored = [t for name, t in tensors if re.search(PROJECTIONS, name.rpartition(".")[0])]
    matrices = [tensor for tensor in stored if tensor.dim() == 2]
    # A tensor's scale is held for each of its rows.
    rows = (
        sum(len(t) for t in matrices if t.element_size() == 1) if len(matrices) < len(stored) else 0
    )
    assert 0 < held <= sum(tensor.nbytes for tensor in matrices) + 4 * rows


@writers("fp8", "gptq_zeros_64", "awq", "compressed_32", "fp8_tensor", "nvfp4")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_parallel_size": 2}, id="tensor"),
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, id="expert"),
        pytest.param({"pipeline_parallel_size": 2}, id="pipeline"),
    ],
)
def test_the_second_of_two_ranks(source, tmp_path, writer, options):
    folders = write_quantized(source(width=256, num_key_value_heads=1), tmp_path, writer)
    assert quantized_modules(load_checked(folders, **options)) >= MLP | {"routed_experts", "o_proj"}


def test_ranks_share_a_group(source, tmp_path):
    model = load_checked(write_quantized(source(), tmp_path, awq(128)), tensor_parallel_size=2)
    assert quantized_modules(model) == EVERYTHING


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_share_a_block(source, tmp_path, ranks):
    folders = write_quantized(source(linear_num_key_heads=4, num_experts=4), tmp_path, fp8())
    assert quantized_modules(load_checked(folders, tensor_parallel_size=ranks)) == EVERYTHING


def test_parts_that_straddle_blocks_are_dequantized(source, tmp_path, lines):
    model = load_checked(
        write_quantized(source(width=384), tmp_path, fp8()), tensor_parallel_size=2
    )
    assert quantized_modules(model) == MIXERS
    assert (
        sum("6 modules (down_proj, experts, gate_up_proj) are dequantized" in s for s in lines) == 1
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("writer", [NVIDIA, compressed_mixed()], ids=["modelopt", "compressed"])
def test_two_formats_and_a_quantized_head(source, tmp_path, writer, ranks):
    folders = write_quantized(source(vocab_size=500), tmp_path, writer, WITH_HEAD)
    held = weights_held(load_checked(folders, tensor_parallel_size=ranks))
    modules = "0.mlp.experts.routed_experts.w2_weight", "1.mlp.shared_expert.down_proj.weight"
    names = "lm_head.weight", *(f"model.layers.{module}" for module in modules)
    other = "nvfp4" if writer is NVIDIA else "fp8"
    assert [held[name].format for name in names] == [other, "nvfp4", other]
    assert held["model.layers.1.self_attn.qkv_proj.weight"].format == "fp8"


@pytest.mark.parametrize(
    "in_config", [None, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}]
)
def test_modelopts_own_file_completes_the_config(source, tmp_path, in_config):
    folder, twin = write_quantized(
        source(), tmp_path, NVIDIA._replace(section=in_config), WITH_HEAD
    )
    entries = {name: NVIDIA.section[name] for name in ("quant_algo", "quantized_layers")}
    file = {"producer": {"name": "modelopt"}, "quantization": entries}
    (folder / "hf_quant_config.json").write_text(json.dumps(file))
    assert quantized_modules(load_checked((folder, twin))) == EVERYTHING | {"lm_head"}


def test_modelopts_fp8_blocks(source, tmp_path):
    folders = write_quantized(source(), tmp_path, modelopt_blocks())
    assert quantized_modules(load_checked(folders, tensor_parallel_size=2)) == EVERYTHING


@writers("fp8", "fp8_rows", "compressed_zeros_64", "nvfp4")
def test_quantized_embeddings_are_dequantized(source, tmp_path, monkeypatch, lines, writer):
    monkeypatch.setattr(layouts, "_WIDENED_AT_ONCE", 384)  # of 512 rows
    folders = write_quantized(source(), tmp_path, writer, rf"{PROJECTIONS}|embed_tokens")
    assert quantized_modules(load_checked(folders)) == EVERYTHING
    assert sum("1 module (embed_tokens) are dequantized" in line for line in lines) == 1


def test_moe_wna16_is_our_kernels(source, tmp_path):
    folder, twin = write_quantized(source(), tmp_path, gptq(), EXPERTS)
    assert_same_weights(model := load(folder, quantization="moe_wna16"), load(twin))
    assert quantized_modules(model) == {"routed_experts"}


@pytest.mark.parametrize(
    ("method", "ranks"), [("fp8", 2), ("fp8_per_tensor", 1), ("fp8_per_channel", 1)]
)
def test_fp8_at_load(tmp_path, method, ranks):
    folder = write_random_checkpoint(tmp_path / "plain", narrow_config(), fused_experts=True)
    model = load(folder, quantization=method, tensor_parallel_size=ranks)
    assert quantized_modules(model) == EVERYTHING
    held = weights_held(model)
    for name, weight in weights_held(load(folder, tensor_parallel_size=ranks)).items():
        # Half a unit in e4m3's last place, or in that of its subnormals.
        limit = weight.abs() / 16 + weight.abs().max() / 448 / 512
        assert ((dequantize(held[name], torch.float32) - weight).abs() <= limit).all(), name


def test_the_drafter_beside_a_quantized_head(source, tmp_path):
    plain = write_drafter(source(num_hidden_layers=4), tmp_path / "plain")
    writer = modelopt_mixed(narrow_config(num_hidden_layers=4))
    folders = write_quantized(plain, tmp_path, writer, rf"^model.*{WITH_HEAD}")
    drafter, twin = map(load_drafter, folders)
    assert_same_weights(drafter, twin)
    assert quantized_modules(drafter) == {"lm_head"}


@writers("fp8", "gptq_zeros_64")
def test_a_dense_model(tmp_path, writer):
    config = dense_config(intermediate_size=384, num_hidden_layers=2, full_attention_interval=2)
    plain = write_random_checkpoint(tmp_path / "plain", config)
    assert quantized_modules(load_checked(write_quantized(plain, tmp_path, writer))) == MIXERS | MLP


@writers("fp8", "awq", "compressed_32")
def test_a_plain_vision_tower_that_no_list_names(source, tmp_path, writer):
    folders = write_quantized(source(vision=True), tmp_path, writer)
    assert quantized_modules(load_checked(folders, skip_tokenizer_init=False)) == EVERYTHING


def test_a_quantized_vision_tower_is_refused_only_if_it_would_run(source, tmp_path):
    module, writer = "model.visual.blocks.0.mlp.linear_fc1", WRITERS["fp8_rows"]
    tensors, _ = writer.pack(weights_of(source(vision=True))[f"{module}.weight"])
    extra = {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}
    folders = write_quantized(source(vision=True), tmp_path, writer, extra=extra)
    with pytest.raises(ValueError, match=r"linear_fc1 is quantized.*--language-model-only"):
        load(folders[0], skip_tokenizer_init=False)
    assert quantized_modules(load_checked(folders, language_model_only=True)) == EVERYTHING


@writers("fp8", "awq")
@pytest.mark.parametrize("modules", [rf"{PROJECTIONS}|mtp\.fc", rf"^model.*{PROJECTIONS}"])
def test_the_drafter(source, tmp_path, writer, modules):
    plain = write_drafter(source(num_hidden_layers=4), tmp_path / "plain")

    drafter, twin = map(load_drafter, write_quantized(plain, tmp_path, writer, modules))
    assert_same_weights(drafter, twin)
    expected = MLP | {"routed_experts", "qkv_proj", "o_proj", "fc"} if "mtp" in modules else set()
    assert quantized_modules(drafter) == expected


@writers("fp8", "gptq", "awq", "compressed_32")
@pytest.mark.parametrize(
    ("modules", "expected"),
    [(EXPERTS, {"routed_experts"}), (rf"(?=.*attn\.){PROJECTIONS}", MIXERS)],
    ids=["experts", "attention"],
)
def test_mixed_quantized_checkpoints(source, tmp_path, writer, modules, expected):
    """No list says what is plain. tests/quantization/test_plan.py has the lists."""
    folders = write_quantized(source(), tmp_path, writer, modules)
    assert quantized_modules(load_checked(folders)) == expected


def test_gates_and_unlike_parts_of_a_stack_are_dequantized(source, tmp_path, lines):
    modules = rf"{EXPERTS}|q_proj|{'|'.join(gate + '$' for gate in GATES)}"
    model = load_checked(write_quantized(source(), tmp_path, compressed(32), modules))
    assert quantized_modules(model) == {"routed_experts", "in_proj_ba"}
    assert sum("(gate, qkv_proj, shared_expert_gate) are dequantized" in s for s in lines) == 1


def test_stacked_fp8_experts(source, tmp_path):
    """As transformers holds them."""
    folder, twin = write_quantized(source(), tmp_path, fp8())
    tensors = weights_of(folder)
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        for stack, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            for suffix in "", "_scale_inv":
                names = [
                    [f"{experts}.{n}.{p}_proj.weight{suffix}" for p in parts] for n in range(3)
                ]
                matrices = [torch.cat([tensors.pop(name) for name in row]) for row in names]
                tensors[f"{experts}.{stack}_proj{suffix}"] = torch.stack(matrices)
    stacked = copy_with(folder, tmp_path / "stacked", tensors)
    assert quantized_modules(load_checked((stacked, twin))) == EVERYTHING


def _halve(tensor):
    return tensor[..., : tensor.shape[-1] // 2].clone()


def _with_code(code):
    def change(tensor):
        tensor.view(torch.uint8)[-1, -1] = code
        return tensor

    return change


@pytest.mark.parametrize(
    ("writer", "name", "change", "message"),
    [
        ("fp8", f"{EXPERT}.weight_scale_inv", _halve, r"{} has shape \(1, 1\); expected \(1, 2\)"),
        ("fp8", "model.layers.1.self_attn.k_proj.weight_scale_inv", torch.t, "{} has shape"),
        ("fp8", f"{EXPERT}.weight_scale_inv", torch.amax, r"{} has shape \(\)"),
        ("gptq", f"{EXPERT}.scales", torch.t, "{} has shape"),
        ("awq", "model.layers.0.linear_attn.in_proj_z.scales", _halve, "{} has shape"),
        ("awq", f"{EXPERT}.qzeros", _halve, "{} has shape"),
        ("compressed_32", f"{EXPERT}.weight_scale", _halve, "{} has shape"),
        ("fp8", f"{EXPERT}.weight", _with_code(0x7F), "{} holds NaN"),
        ("fp8", "model.layers.1.self_attn.o_proj.weight", _with_code(0xFF), "{} holds NaN"),
        ("fp8", f"{EXPERT}.weight", torch.Tensor.bfloat16, "{} is torch.bfloat16"),
        ("gptq", f"{EXPERT}.g_idx", lambda order: order.flip(0), "{} reorders the columns"),
        ("gptq", f"{EXPERT}.qzeros", lambda zeros: zeros.cumsum(1).int(), "{} holds zero points"),
        ("gptq", f"{EXPERT}.qweight", None, f"reads: {EXPERT}.weight$"),
        ("fp8", f"{EXPERT}.weight_scale_inv", lambda s: s / 0, "{} holds NaN or infinity"),
        ("gptq", f"{EXPERT}.scales", None, "reads: {}"),
        ("awq", f"{EXPERT}.qzeros", None, f"reads: {EXPERT}.qzeros"),
        ("fp8", "model.layers.1.self_attn.o_proj.weight_scale_inv", None, "reads: {}"),
        ("nvfp4", f"{EXPERT}.weight", _halve, "{} has shape"),
        ("nvfp4", f"{EXPERT}.weight_scale", _halve, "{} has shape"),
        ("nvfp4", f"{EXPERT}.weight_scale", torch.Tensor.float, "{} is torch.float32"),
        ("nvfp4", f"{EXPERT}.weight_scale", _with_code(0x7F), "{} holds NaN"),
        ("nvfp4", f"{EXPERT}.weight_scale", _with_code(0xB8), "{} holds a negative scale"),
        ("nvfp4", f"{EXPERT}.weight_scale_2", lambda s: s.repeat(2), r"{} has shape \(2,\)"),
        ("nvfp4", f"{EXPERT}.weight_scale_2", lambda s: s / 0, "{} holds NaN or infinity"),
        ("nvfp4", f"{EXPERT}.weight_scale_2", None, "reads: {}"),
        ("compressed_nvfp4", f"{EXPERT}.weight_global_scale", torch.zeros_like, "{} is zero"),
        ("fp8_rows", f"{EXPERT}.weight_scale", lambda s: s[:1], "{} has shape"),
        ("fp8_tensor", f"{EXPERT}.weight_scale", None, "reads: {}"),
    ],
)
def test_a_damaged_tensor_is_named(source, tmp_path, writer, name, change, message):
    folder, _ = write_quantized(source(), tmp_path, WRITERS[writer])
    tensors = weights_of(folder)
    tensor = tensors.pop(name)
    tensors |= {name: change(tensor).contiguous()} if change else {}
    with pytest.raises(CheckpointError, match=message.format(name)):
        load(copy_with(folder, tmp_path / "damaged", tensors))


@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.k_proj.k_bias", f"{EXPERT}.pre_quant_scale"]
)
def test_a_tensor_that_the_format_does_not_have_is_named(source, tmp_path, name):
    folder, _ = write_quantized(source(), tmp_path, WRITERS["nvfp4"], extra={name: torch.ones(256)})
    with pytest.raises(CheckpointError, match=f"{name} is no part of the format"):
        load(folder)


@writers("fp8", "gptq", "awq", "fp8_rows", "nvfp4")
def test_dummy_weights_are_finite_and_small(tmp_path, writer):
    folder = write_config(tmp_path, narrow_config(quantization_config=writer.section))
    model = load(folder, load_format="dummy", dtype="float16")
    assert quantized_modules(model) >= EVERYTHING
    for name, weight in weights_held(model).items():
        assert "proj" not in name or dequantize(weight, torch.float32).abs().max() < 0.01, name


@writers("fp8", "gptq", "awq", "fp8_rows", "nvfp4")
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_reload_keeps_the_addresses(source, tmp_path, monkeypatch, writer, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, _ = write_quantized(source(), tmp_path / "first", writer)
    second, twin = write_quantized(source(seed=1), tmp_path / "second", writer)
    config = engine_config(first)
    with as_last_rank(config):
        model = get_model(vllm_config=config)
        addresses = {name: p.data_ptr() for name, p in model.named_parameters()}
        for folder in first, second:
            reload_weights_from_iterator(config, model, weights_of(folder).items(), True)
    assert_same_weights(model, load(twin))
    assert addresses == {name: p.data_ptr() for name, p in model.named_parameters()}


def test_load_weights_writes_fp8_in_place_and_refuses_repacked_weights(source, tmp_path):
    model = load(write_quantized(source(), tmp_path / "first", fp8())[0])
    second, twin = write_quantized(source(seed=1), tmp_path / "second", fp8())
    model.load_weights(weights_of(second).items())
    assert_same_weights(model, load(twin))
    folder, _ = write_quantized(source(), tmp_path / "packed", gptq())
    with pytest.raises(RuntimeError, match="use reload_weights"):
        load(folder).load_weights(weights_of(folder).items())


@pytest.mark.parametrize(
    ("writer", "stem"),
    [
        (fp8(), "{0}_proj.output_scale"),
        (gptq(), "{0}_scale"),
        (compressed(32).listing(kv_cache_scheme=FP8_CACHE), "{0}_scale"),
        (modelopt_nvfp4(), "{0}_proj.{0}_scale"),
    ],
    ids=["fp8", "gptq", "compressed", "modelopt"],
)
def test_the_caches_scales_reach_the_attention_layer(source, tmp_path, writer, stem):
    scales = {"k": 0.25, "v": 0.5}
    extra = {
        f"model.layers.1.self_attn.{stem.format(kind)}": torch.tensor([scale])
        for kind, scale in scales.items()
    }
    folder, _ = write_quantized(source(), tmp_path, writer, extra=extra)
    config = engine_config(folder, dtype="bfloat16", kv_cache_dtype="bfloat16")
    with as_last_rank(config):
        model = initialize_model(config)
    model.load_weights(weights_of(folder).items())
    layer = model.model.layers[1].self_attn.attn
    assert {"k": layer.k_scale.item(), "v": layer.v_scale.item()} == scales
