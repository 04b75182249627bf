"""Writes model folders that vLLM and transformers load."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from model_patches.checkpoints import tokenizer
from model_patches.checkpoints.vision import PROCESSOR_FILES, with_vision_tower
from model_patches.quantization.dialects import read_format
from model_patches.quantization.plan import Plan

_SHARD_BYTES = 2 << 30
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def write_config(
    folder: str | os.PathLike[str], config: dict[str, Any], *, vision: bool = False
) -> Path:
    """Write a model without weights, for vLLM's `load_format="dummy"`, and return its folder.

    `config` is a flat text config, as from `text_config`. Beside `config.json` go the tokenizer
    and, with `vision`, the processor's files. The folder must be new or empty.
    """
    with all_or_nothing(folder) as path:
        _write_description(path, config, vision)
    return path


def write_random_checkpoint(
    folder: str | os.PathLike[str],
    config: dict[str, Any],
    *,
    vision: bool = False,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
    fused_experts: bool = False,
    device: str | torch.device = "cpu",
) -> Path:
    """Write what `write_config` does plus random weights, and return the folder.

    `dtype` replaces the config's. `fused_experts` stores each layer's experts as two stacked
    tensors instead of three matrices an expert. The values are drawn in fp32 on `device`, one
    parameter at a time, so one seed gives the same model in every dtype and both formats, but
    another model on another kind of device. Under a `quantization_config` for block FP8,
    symmetric GPTQ or ModelOpt they are quantized there too, and each expert is stored by itself.
    """
    # Importing transformers takes seconds, which `write_config` does not need to spend.
    from model_patches.checkpoints import quantizer, weights

    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be one of {_DTYPES}")
    generator = torch.Generator(device).manual_seed(seed)
    section = config.get("quantization_config")
    plan = Plan(read_format(section), config) if section else None

    def tensors(shapes: dict[str, torch.Size]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape in shapes.items():
            # At an embedding's scale, a tied head would give logits in the hundreds.
            is_head = config.get("tie_word_embeddings") and name.endswith("embed_tokens.weight")
            tensor = weights.draw("lm_head.weight" if is_head else name, shape, generator).to(dtype)
            is_whole = fused_experts and not plan
            for part, rows in [(name, tensor)] if is_whole else weights.split_experts(name, tensor):
                quantized = plan and quantizer.quantize(part, rows, plan)
                yield from (quantized or {part: rows.cpu()}).items()

    with all_or_nothing(folder) as path:
        _write_description(path, config | {"dtype": str(dtype).removeprefix("torch.")}, vision)
        write_shards(path, tensors(weights.parameter_shapes(path)))
    return path


@contextmanager
def all_or_nothing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Provide an empty folder, and put it back as it was if the block fails."""
    path = Path(folder)
    existed = path.exists()
    if existed and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except BaseException:
        for file in path.iterdir():
            file.unlink()
        if not existed:
            path.rmdir()
        raise


def _write_description(folder: Path, config: dict[str, Any], vision: bool) -> None:
    tokenizer.build_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(tokenizer.CHAT_TEMPLATE, encoding="utf-8")
    config = {"eos_token_id": tokenizer.SPECIAL_IDS[tokenizer.END_OF_TURN]} | config
    length = {"model_max_length": config["max_position_embeddings"]}
    files = {
        "config.json": with_vision_tower(config) if vision else config,
        "tokenizer_config.json": tokenizer.CONFIG | length,
        **(PROCESSOR_FILES if vision else {}),
    }
    for name, contents in files.items():
        write_json(folder / name, contents)


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Save tensors as they arrive, so that memory holds one shard and not the model."""
    file_of: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        file = f"model-{size // _SHARD_BYTES + 1:05d}.safetensors"
        shard[name], file_of[name], size = tensor, file, size + tensor.nbytes
        if size // _SHARD_BYTES > (size - tensor.nbytes) // _SHARD_BYTES:
            save_file(shard, folder / file, metadata={"format": "pt"})
            shard = {}
    if shard:
        save_file(shard, folder / file, metadata={"format": "pt"})
    index = {"metadata": {"total_size": size}, "weight_map": file_of}
    write_json(folder / "model.safetensors.index.json", index)


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
