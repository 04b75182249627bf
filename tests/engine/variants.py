"""A checkpoint quantized or adapted, beside the plain weights that it stands for, or with MTP."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

BLOCK, RANK = 128, 8


def _weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def _copy(source, folder, weights, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def write_fp8(source, root):
    """Block-scaled FP8 as Qwen publishes it, gates left alone; and its dequantized twin."""
    plain, packed, kept = _weights(source), {}, []
    for name, weight in plain.items():
        if not re.search(r"(_proj|in_proj_qkv|in_proj_z)\.weight$", name):
            packed[name] = weight
            kept.append(name.removesuffix(".weight"))
            continue
        tiles = weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        codes = (tiles / scales).to(torch.float8_e4m3fn)
        packed[name], packed[f"{name}_scale_inv"] = codes.view(weight.shape), scales[:, 0, :, 0]
        plain[name] = (codes.float() * scales).view(weight.shape)
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": kept,
    }
    fp8 = _copy(source, root / "fp8", packed, quantization_config=quantization)
    return fp8, _copy(source, root / "dequantized", plain)


def write_drafter(source, folder):
    """Adds an MTP layer, and makes a token depend enough on the last one for drafts to hit."""
    weights, generator = _weights(source), torch.Generator().manual_seed(0)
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
    return _copy(source, folder, weights, mtp_num_hidden_layers=1)


def write_adapter(source, root, targets=("in_proj_qkv", "gate_proj", "up_proj", "down_proj")):
    """A LoRA adapter on the `targets` outside the shared expert; and the merged model."""
    merged, adapter, generator = _weights(source), {}, torch.Generator().manual_seed(0)
    for name, weight in merged.items():
        if name.split(".")[-2] in targets and "shared_expert" not in name:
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
    return folder, _copy(source, root / "merged", merged)
