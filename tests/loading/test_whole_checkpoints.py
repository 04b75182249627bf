"""Every parameter that the model reads is filled by a tensor of its shape, or the load stops."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.model_executor.model_loader import get_model

from model_patches.checkpoints import write_config, write_random_checkpoint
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
)
from tests.quantization.writers import PROJECTIONS, awq, fp8, gptq, write_quantized

pytestmark = pytest.mark.usefixtures("worker")

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
OUT_PROJ = "model.layers.0.linear_attn.out_proj.weight"
LAST_RANKS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pipeline": {"pipeline_parallel_size": 2},
}
TEXT_ALONE, TIED = {"language_model_only": True}, {"tie_word_embeddings": True}


def without(folder, target, *names):
    return copy_with(
        folder, target, {k: v for k, v in weights_of(folder).items() if k not in names}
    )


def as_pickle(folder):
    torch.save(weights_of(folder), folder / "pytorch_model.bin")
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def kinds(source, tmp_path_factory):
    """Gives a whole checkpoint of each kind, and the options that load it."""

    @cache
    def write(kind):
        root = tmp_path_factory.mktemp(kind)
        if writer := {"fp8": fp8, "gptq": gptq, "awq": awq}.get(kind):
            # Without safetensors' headers, only lists could say that these two are plain.
            modules = PROJECTIONS if kind == "fp8" else f"{PROJECTIONS}|in_proj_[ab]"
            return write_quantized(source(linear_num_value_heads=16), root, writer(), modules)[
                0
            ], {}
        if kind == "stacked":
            return write_random_checkpoint(root, narrow_config(), fused_experts=True), {}
        if kind == "dense":
            return write_random_checkpoint(root, dense_config()), {}
        if kind == "stock":
            return source(), {"hf_overrides": {"output_gate_type": "sigmoid"}}
        return source(vision=kind == "vision"), {"skip_tokenizer_init": kind != "vision"}

    return write


KINDS = ["plain", "stacked", "dense", "vision", "stock", "fp8", "gptq", "awq"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(data=st.data(), is_pickled=st.booleans())
def test_a_checkpoint_without_any_one_tensor(kinds, tmp_path_factory, kind, data, is_pickled):
    folder, options = kinds(kind)
    needed = [name for name in weights_of(folder) if not name.endswith(("g_idx", "qzeros"))]
    name = data.draw(st.sampled_from(sorted(needed)))
    damaged = without(folder, tmp_path_factory.mktemp("lacks") / "model", name)
    with pytest.raises(CheckpointError, match=f"reads: {re.escape(name.rpartition('.')[0])}"):
        load(as_pickle(damaged) if is_pickled else damaged, **options)
    shutil.rmtree(damaged)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(data=st.data(), change=st.sampled_from([-1, 1]))
def test_a_checkpoint_with_any_one_tensor_resized(kinds, tmp_path_factory, kind, data, change):
    folder, options = kinds(kind)
    tensors = weights_of(folder)
    needed = [name for name in tensors if not name.endswith(("g_idx", "qzeros"))]
    name = data.draw(st.sampled_from(sorted(needed)))
    shape = list(tensors[name].shape)
    shape[data.draw(st.integers(0, len(shape) - 1))] += change
    both = f"{name} has shape {tuple(shape)}", str(tuple(tensors[name].shape))
    tensors[name] = torch.zeros(shape, dtype=tensors[name].dtype)
    damaged = copy_with(folder, tmp_path_factory.mktemp("resized") / "model", tensors)
    with pytest.raises(CheckpointError, match=".*".join(map(re.escape, both))):
        load(damaged, **options)
    shutil.rmtree(damaged)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("plain", ["lm_head.weight"]),
        ("plain", [OUT_PROJ, "model.layers.1.mlp.gate.weight", EXPERT]),
        ("stacked", ["model.layers.0.mlp.experts.gate_up_proj"]),
        ("fp8", ["model.layers.0.linear_attn.A_log"]),
        ("fp8", [EXPERT, f"{EXPERT}_scale_inv"]),
    ],
)
def test_the_refusal_names_each_missing_tensor(kinds, tmp_path, kind, names):
    with pytest.raises(CheckpointError) as refusal:
        load(without(kinds(kind)[0], tmp_path / "model", *names))
    named = str(refusal.value).partition("reads: ")[2].split(", ")
    assert named == [name for name in names if "scale" not in name]


def stack_experts(tensors, leaf, projection):
    """In place. `leaf` is as each expert has it."""
    for layer in (0, 1):
        experts = f"model.layers.{layer}.mlp.experts"
        each = [tensors.pop(f"{experts}.{n}.{projection}.{leaf}") for n in range(3)]
        tensors[f"{experts}.{projection}.{leaf}"] = torch.stack(each)


def test_stacks_of_experts_that_vllm_would_drop(source, tmp_path):
    tensors = weights_of(source())
    for projection in "gate_proj", "up_proj":
        stack_experts(tensors, "weight", projection)
    with pytest.raises(CheckpointError, match=r"reads: model.layers.0.mlp.experts.gate_up_proj,"):
        load(copy_with(source(), tmp_path / "stacked", tensors))


@pytest.mark.parametrize("kept", [slice(2), 0])
def test_a_stack_of_scales_for_too_few_experts(kinds, tmp_path, kept):
    folder, name = kinds("fp8")[0], "model.layers.1.mlp.experts.down_proj.weight_scale_inv"
    tensors = weights_of(folder)
    for leaf in "weight", "weight_scale_inv":
        stack_experts(tensors, leaf, "down_proj")
    load(copy_with(folder, tmp_path / "whole", tensors))
    tensors[name] = tensors[name][kept].clone()
    with pytest.raises(CheckpointError, match=rf"{name} has shape .*expected \(3, "):
        load(copy_with(folder, tmp_path / "short", tensors))


CLASSIFIERS = [
    ({}, {"runner": "pooling", "convert": "classify"}),
    ({"architectures": ["Qwen3_5MoeForSequenceClassification"]}, {}),
]


@pytest.mark.parametrize(("entries", "options"), CLASSIFIERS)
def test_a_classifier_needs_its_head(source, tmp_path, entries, options):
    tensors = weights_of(source())
    with pytest.raises(CheckpointError, match=r"reads: score\.weight$"):
        load(copy_with(source(), tmp_path / "lacks", tensors, **entries), **options)
    tensors["score.weight"] = torch.ones(2, 256)
    model = load(copy_with(source(), tmp_path / "whole", tensors, **entries), **options)
    assert model.score.weight.eq(1).all()
    with pytest.raises(ValueError, match="the model has attention_bias="):
        biased = copy_with(source(), tmp_path / "biased", tensors, attention_bias=True, **entries)
        engine_config(biased, **options)


@pytest.mark.parametrize("split", LAST_RANKS)
def test_each_rank_of_a_split_model_checks(source, tmp_path, split):
    with pytest.raises(CheckpointError, match=EXPERT):
        load(without(source(), tmp_path / "lacks", EXPERT), **LAST_RANKS[split])
    wide = copy_with(source(), tmp_path / "wide", weights_of(source()), moe_intermediate_size=256)
    with pytest.raises(
        CheckpointError, match=r"\(\d+, \d+\), but the config gives it \(256, 256\)"
    ):
        load(wide, **LAST_RANKS[split])


def test_a_rank_that_reads_only_its_own_experts_misses_only_those(source, tmp_path):
    options = LAST_RANKS["expert"] | {"enable_ep_weight_filter": True}
    assert_same_weights(load(source(), **options), load(source(), **LAST_RANKS["expert"]))
    with pytest.raises(CheckpointError, match=EXPERT):
        load(without(source(), tmp_path / "lacks", EXPERT), **options)


@pytest.mark.parametrize("kind", ["plain", "gptq"])
def test_drafts_on_a_checkpoint_without_an_mtp_head(kinds, kind):
    with pytest.raises(CheckpointError, match="this checkpoint has no MTP head"):
        load_drafter(kinds(kind)[0])


def test_an_mtp_head_must_be_whole_only_for_drafts(source, tmp_path):
    whole = write_drafter(source(num_hidden_layers=4), tmp_path / "whole")
    name = "mtp.layers.0.self_attn.k_proj.weight"
    folder = without(whole, tmp_path / "lacks", name)
    assert_same_weights(load(folder), load(whole))
    with pytest.raises(CheckpointError, match=f"reads: {name}$"):
        load_drafter(folder)


@pytest.mark.parametrize("start", ["auto", "dummy"])
def test_partial_updates_still_work_and_keep_to_their_shapes(source, start):
    model, new = load(source(), load_format=start), weights_of(source(seed=1))[OUT_PROJ]
    model.load_weights([(OUT_PROJ, new)])
    with pytest.raises(CheckpointError, match=f"{OUT_PROJ} has shape"):
        model.load_weights([(OUT_PROJ, new.repeat(1, 2))])
    assert torch.equal(model.model.layers[0].linear_attn.out_proj.weight, new)


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", "model.language_model."])
def test_a_text_models_names_under_an_image_text_config(source, tmp_path, prefix):
    whole = source(vision=True)
    tensors = {
        name.replace("model.language_model.", prefix): tensor
        for name, tensor in weights_of(whole).items()
        if "visual" not in name
    }
    folder = copy_with(whole, tmp_path / "text", tensors)
    assert_same_weights(load(folder, **TEXT_ALONE), load(whole, **TEXT_ALONE))
    with pytest.raises(CheckpointError, match=r"model\.visual\..*--language-model-only"):
        load(folder, skip_tokenizer_init=False)


def test_an_image_text_models_tensors_under_a_text_config(source, tmp_path):
    whole = source(vision=True)
    model = load(copy_with(source(), tmp_path / "text", weights_of(whole)))
    assert_same_weights(model, load(whole, **TEXT_ALONE).language_model)


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("level", ["top", "text"])
def test_embeddings_tied_at_one_level_alone(source, tmp_path, level, has_head):
    """A head that the checkpoint holds counts, as in transformers."""
    whole = source(vision=True)
    folder = without(whole, tmp_path / "tied", *([] if has_head else ["lm_head.weight"]))
    edit_config(folder, lambda c: (c if level == "top" else c["text_config"]).update(TIED))
    name = "lm_head.weight" if has_head else "model.language_model.embed_tokens.weight"
    head = load(folder, **TEXT_ALONE).language_model.lm_head
    assert torch.equal(head.weight, weights_of(whole)[name])


def test_a_pickled_head_under_a_tied_config(source, tmp_path):
    tensors = weights_of(source())
    with pytest.raises(CheckpointError, match="Set tie_word_embeddings to false"):
        load(as_pickle(copy_with(source(), tmp_path / "other", tensors, **TIED)))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    model = load(as_pickle(copy_with(source(), tmp_path / "same", tensors, **TIED)))
    assert torch.equal(model.lm_head.weight, tensors["lm_head.weight"])


@pytest.mark.parametrize("entry", [{"attention_bias": True}, {"norm_topk_prob": False}])
def test_an_entry_that_vllm_and_transformers_read_differently(tmp_path, entry):
    with pytest.raises(ValueError, match=f"the model has {next(iter(entry))}="):
        engine_config(write_config(tmp_path, narrow_config(**entry)))


def test_a_routers_entry_means_nothing_to_a_dense_model(tmp_path):
    config = engine_config(write_config(tmp_path, dense_config() | {"norm_topk_prob": False}))
    assert config.model_config.architecture == "Qwen3_5ForCausalLM"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


def rotations(folder, overrides):
    model = load(folder, hf_overrides=overrides, **TEXT_ALONE)
    return (
        getattr(model, "language_model", model).model.layers[1].self_attn.rotary_emb.cos_sin_cache
    )


@pytest.mark.parametrize("vision", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [{"rope_parameters": YARN}, {"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}],
)
def test_yarn_applies_at_whichever_level_it_is_overridden(source, tmp_path, vision, overrides):
    folder = copy_with(source(vision=vision), tmp_path / "yarn", weights_of(source(vision=vision)))
    edit_config(folder, lambda c: c.get("text_config", c)["rope_parameters"].update(YARN))
    table = rotations(source(vision=vision), overrides)
    assert len(table) == 32768 and torch.equal(table, rotations(folder, {}))


@pytest.mark.parametrize("vision", [False, True])
def test_overrides_beside_the_rope_parameters_reach_the_text_model(source, vision):
    def text(overrides):
        config = engine_config(source(vision=vision), hf_overrides=overrides, **TEXT_ALONE)
        return config.model_config.hf_text_config

    assert text({"rope_theta": 5e5}).rope_parameters["rope_theta"] == 5e5
    yarn = {"rope_type": "yarn", "factor": 4.0}
    assert (
        text({"rope_parameters": yarn}).rope_parameters["original_max_position_embeddings"] == 8192
    )
    longer = text({"rope_parameters": YARN, "max_position_embeddings": 32768})
    assert longer.max_position_embeddings == 32768


def test_yarn_at_a_files_top_level_is_refused_with_a_spelling_that_works(source, tmp_path):
    whole, top = source(vision=True), {"rope_parameters": YARN, "max_position_embeddings": 32768}
    folder = copy_with(whole, tmp_path / "top", weights_of(whole), **top)
    with pytest.raises(ValueError, match="top level") as refusal:
        engine_config(folder, **TEXT_ALONE)
    spelling = json.loads(re.search("--hf-overrides '(.*?)'", str(refusal.value))[1])
    assert len(rotations(folder, spelling)) == 32768


def test_every_position_that_may_be_served_has_a_rotation(source, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    model = load(source(), max_model_len=20000)
    assert len(model.model.layers[1].self_attn.rotary_emb.cos_sin_cache) >= 20000
    rope = {"rope_parameters": YARN | {"factor": 2.0}}
    config = engine_config(source(), max_model_len=20000, hf_overrides=rope)
    with as_last_rank(config), pytest.raises(ValueError, match="reach 16384 positions"):
        get_model(vllm_config=config)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"linear_num_key_heads": 3, "linear_num_value_heads": 6}, "linear_num_key_heads is 3"),
        ({"num_attention_heads": 6, "num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"linear_num_key_heads": 4, "linear_num_value_heads": 6}, "a multiple of linear_num_key"),
    ],
)
def test_heads_that_cannot_be_shared_are_refused_at_start_up(tmp_path, sizes, cause):
    with pytest.raises(ValueError, match=cause):
        engine_config(write_config(tmp_path, narrow_config(**sizes)), tensor_parallel_size=2)
