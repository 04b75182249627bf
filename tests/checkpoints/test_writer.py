import pytest
import torch
import transformers
from PIL import Image

from model_patches.checkpoints import text_config, write_config, write_random_checkpoint, writer


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


@pytest.mark.parametrize("size", ["tiny", "odd"])
def test_logits_are_peaked_and_every_expert_is_used(tmp_path, size):
    config = text_config(size)
    model = load(write_random_checkpoint(tmp_path, config))
    output = model(torch.arange(200)[None], output_router_logits=True)
    assert output.logits.softmax(-1).amax(-1).mean() > 50 / config["vocab_size"]
    for logits in output.router_logits:
        chosen = logits.topk(config["num_experts_per_tok"]).indices
        assert len(chosen.unique()) == config["num_experts"]


def test_no_parameter_is_constant_and_gdn_remembers_a_distant_token(tmp_path):
    model = load(write_random_checkpoint(tmp_path, text_config("tiny")))
    assert [name for name, value in model.named_parameters() if value.std() == 0] == []
    tokens = torch.arange(100).repeat(2, 1)
    tokens[1, 0] = 300
    after_first_layer = model(tokens, output_hidden_states=True).hidden_states[1]
    assert (after_first_layer[0, -1] - after_first_layer[1, -1]).abs().max() > 1e-3


@pytest.mark.parametrize("vision", [False, True])
def test_one_seed_gives_one_model_in_every_format(tmp_path, monkeypatch, vision):
    def weights(name, **options):
        folder = tmp_path / name
        write_random_checkpoint(folder, text_config("odd"), vision=vision, **options)
        return load(folder).state_dict()

    plain = weights("plain")
    assert not torch.equal(weights("other", seed=1)["lm_head.weight"], plain["lm_head.weight"])
    monkeypatch.setattr(writer, "_SHARD_BYTES", 1 << 20)
    fused = weights("fused", fused_experts=True, dtype=torch.bfloat16)
    assert len(list((tmp_path / "fused").glob("*.safetensors"))) > 1
    for name, value in plain.items():
        assert torch.equal(fused[name], value.bfloat16()), name


def test_dense_model_with_tied_embeddings(tmp_path):
    config = text_config(
        "27B",
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=4,
        vocab_size=300,
        tie_word_embeddings=True,
    )
    model = load(write_random_checkpoint(tmp_path, config))
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


def test_tokenizer_round_trips_text_and_decodes_every_id(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        write_config(tmp_path, text_config("odd"))
    )
    assert len(tokenizer) == 509
    assert all(tokenizer.decode([token]) for token in range(509))
    text = "Grüße, 世界 .\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.eos_token_id == transformers.AutoConfig.from_pretrained(tmp_path).eos_token_id


def test_an_image_changes_the_logits(tmp_path):
    model = load(write_random_checkpoint(tmp_path, text_config("odd"), vision=True))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}])

    def logits(colour):
        image = Image.new("RGB", (96, 64), colour)
        inputs = processor(text=[prompt], images=[image], return_tensors="pt")
        assert (inputs["input_ids"] == model.config.image_token_id).sum() == 6
        return model(**inputs).logits[0, -1]

    assert (logits("red") - logits("blue")).abs().max() > 0.1


@pytest.mark.parametrize("write", [write_config, write_random_checkpoint])
def test_a_folder_with_files_is_refused(tmp_path, write):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        write(tmp_path, text_config("tiny"))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("subfolder", ["", "new"])
def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch, subfolder):
    def disk_full(*args, **kwargs):
        raise OSError("no space left")

    monkeypatch.setattr(writer, "save_file", disk_full)
    with pytest.raises(OSError, match="no space left"):
        write_random_checkpoint(tmp_path / subfolder, text_config("tiny"))
    assert list(tmp_path.iterdir()) == []


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="vocab_size is 100"):
        write_config(tmp_path, text_config("tiny", vocab_size=100))
    with pytest.raises(ValueError, match=r"dtype is torch\.int8"):
        write_random_checkpoint(tmp_path, text_config("tiny"), dtype=torch.int8)
