"""A model on transformers. A checkpoint in one of our quantized formats runs dequantized."""

from typing import Any

import torch
import transformers

from model_patches.tools.compare.dequantized import dequantized_weights, drop_quantization
from model_patches.tools.compare.engine import Engine, Output, Tokens, UnsupportedError


class TransformersEngine(Engine):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions keep ten bits
        config = transformers.AutoConfig.from_pretrained(model)
        super().__init__(config.get_text_config().vocab_size)
        self.device = options.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
        model_class = getattr(transformers, config.architectures[0])
        dtype = options.get("dtype", "auto")
        if weights := dequantized_weights(model, config, torch.device(self.device), dtype):
            drop_quantization(config)
            self.model = model_class.from_pretrained(
                None, config=config, state_dict=weights, dtype=dtype
            )
        else:
            self.model = model_class.from_pretrained(model, dtype=dtype)
        self.model.to(self.device).eval()
        self._drafts = options.get("speculative_config")
        self._unseen: list[Tokens] = []
        self._cache: Any = None

    def submit(self, prompt: Tokens, new: int, **style: bool) -> None:
        if style or self._drafts:
            raise UnsupportedError("transformers is timed on plain greedy batches alone")
        self._unseen.append(prompt)
        self._left = new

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
