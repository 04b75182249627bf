"""A model on transformers. A checkpoint in one of our quantized formats runs dequantized."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from model_patches.quantization.dialects import completed, read_format
from model_patches.quantization.plan import Plan
from model_patches.quantization.stored import is_plain
from model_patches.quantization.stream import CheckpointStream
from model_patches.tools.compare.engine import Engine, Output, Tokens, UnsupportedError

_SECTIONS = ("quantization_config", "compression_config")


def _tensors(model: str) -> Iterator[tuple[str, Tensor]]:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(model, allow_patterns="*.safetensors"))
    for file in sorted(folder.glob("*.safetensors")):
        yield from load_file(file).items()


def _json_file(model: str, name: str) -> Any:
    file = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return file and json.loads(Path(file).read_bytes())


def _dequantized_weights(
    model: str, config: Any, device: torch.device, dtype: str
) -> dict[str, Tensor]:
    """On the host, after the work is done on `device`. Empty unless our kernels take the format."""
    text = config.get_text_config()
    sections = (getattr(part, name, None) for part in (config, text) for name in _SECTIONS)
    if not (section := completed(next(filter(None, sections), None), partial(_json_file, model))):
        return {}
    plan = Plan(read_format(section), text.to_dict())
    if plan.left():
        return {}  # transformers may have a library for it.
    wanted = torch.float32 if dtype == "auto" else getattr(torch, dtype)
    stream = CheckpointStream(plan, lambda _: None, device, wanted)
    weights = {
        name: tensor.cpu()
        for name, tensor in stream(_tensors(model))
        if not name.endswith((".k_scale", ".v_scale"))
    }
    stream.require_nothing_waits()
    if left := [name for name, t in weights.items() if t.dim() > 1 and not is_plain("weight", t)]:
        raise ValueError(f"cannot dequantize {left[0]}, which is outside the text model's layers")
    return weights


class TransformersEngine(Engine):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions keep ten bits
        config = transformers.AutoConfig.from_pretrained(model)
        super().__init__(config.get_text_config().vocab_size)
        self.device = options.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
        model_class = getattr(transformers, config.architectures[0])
        dtype = options.get("dtype", "auto")
        if weights := _dequantized_weights(model, config, torch.device(self.device), dtype):
            for part, name in product((config, config.get_text_config()), _SECTIONS):
                vars(part).pop(name, None)
            self.model = model_class.from_pretrained(
                None, config=config, state_dict=weights, dtype=dtype
            )
        else:
            self.model = model_class.from_pretrained(model, dtype=dtype)
        self.model.to(self.device).eval()
        self._drafts = options.get("speculative_config")
        self._unseen: list[Tokens] = []
        self._cache: Any = None

    def submit(self, prompt: Tokens, new: int, **style: bool) -> str:
        if style or self._drafts:
            raise UnsupportedError("transformers is timed on plain greedy batches alone")
        self._unseen.append(prompt)
        self._left = new
        return str(len(self._unseen) - 1)

    @torch.no_grad()
    def advance(self) -> list[Output]:
        ids = torch.tensor(self._unseen, device=self.device)
        out = self.model(ids, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._unseen, self._cache = out.logits.argmax(-1).tolist(), out.past_key_values
        self._left -= 1
        return [(str(row), tokens, not self._left) for row, tokens in enumerate(self._unseen)]

    def cancel(self) -> None:
        self._unseen, self._cache = [], None

    @torch.no_grad()
    def score(self, sequences: list[Tokens], new: int, **inputs: Any) -> list[list[float]]:
        """In one pass over each sequence, so that no cache is trusted."""
        scores = []
        for sequence in sequences:
            ids = torch.tensor(sequence, device=self.device)
            logits = self.model(ids[None], use_cache=False, **inputs).logits[0, :-1].float()
            scores.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist())
        return scores
