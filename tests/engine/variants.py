"""A checkpoint adapted, beside the plain weights that it stands for, or with MTP."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

RANK = 8


def weights_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def copy_with(source, folder, weights, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def write_drafter(source, folder):
    """Adds an MTP layer, and makes a token depend enough on the last one for drafts to hit."""
    weights, generator = weights_of(source), torch.Generator().manual_seed(0)
    text = "model." if "model.norm.weight" in weights else "model.language_model."
    weights[f"{text}embed_tokens.weight"] *= 8
    norm = weights[f"{text}norm.weight"]
    for name, weight in list(weights.items()):
        if name.startswith(f"{text}layers.3."):
            scale = 0.1 if re.search(r"(o|down)_proj", name) else 1
            weights[name.replace(f"{text}layers.3.", "mtp.layers.0.")] = weight * scale
    noise = torch.randn(len(norm), len(norm), generator=generator) / len(norm)
    weights["mtp.fc.weight"] = torch.cat([torch.eye(len(norm)), noise], dim=1).to(norm.dtype)
    weights["mtp.norm.weight"] = norm.clone()
    for part in "embedding", "hidden":
        weights[f"mtp.pre_fc_norm_{part}.weight"] = torch.zeros_like(norm)
    return copy_with(source, folder, weights, mtp_num_hidden_layers=1)


def write_adapter(source, root, targets=("in_proj_qkv", "gate_proj", "up_proj", "down_proj")):
    """A LoRA adapter on `targets`, which name the shared expert's in full; and the merged model."""
    merged, adapter, generator = weights_of(source), {}, torch.Generator().manual_seed(0)
    for name, weight in merged.items():
        module = name.rpartition(".")[0]
        if re.sub(r".*?(shared_expert\.)?(\w+)$", r"\1\2", module) in targets:
            rows, columns = weight.shape
            a = (torch.randn(RANK, columns, generator=generator) / columns**0.5).bfloat16()
            b = (torch.randn(rows, RANK, generator=generator) / RANK).bfloat16()
            stem = "base_model.model." + name.removesuffix(".weight")
            adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            merged[name] = weight.float() + b.float() @ a.float()
    folder = root / "adapter"
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, copy_with(source, root / "merged", merged)
