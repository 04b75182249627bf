"""A model on transformers. A checkpoint in one of our quantized formats runs dequantized."""

from typing import Any

import torch
import transformers

from model_patches.tools.compare.dequantized import dequantized_weights, drop_quantization
from model_patches.tools.compare.engine import Engine, Tokens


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

    @torch.no_grad()
    def generate(self, prompts: list[Tokens], new: int) -> list[Tokens]:
        """The prompts must be of one length."""
        ids = torch.tensor(prompts, device=self.device)
        lengths = {"min_new_tokens": new, "max_new_tokens": new}
        out = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths
        )
        return out[:, -new:].tolist()

    @torch.no_grad()
    def score(self, sequences: list[Tokens], new: int, **inputs: Any) -> list[list[float]]:
        """In one pass over each sequence, so that no cache is trusted."""
        scores = []
        for sequence in sequences:
            ids = torch.tensor(sequence, device=self.device)
            logits = self.model(ids[None], use_cache=False, **inputs).logits[0, :-1].float()
            scores.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist())
        return scores
