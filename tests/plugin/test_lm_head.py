"""The heads that our kernel cannot take go to vLLM's own, and say so."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from model_patches import paths
from model_patches.checkpoints import text_config, write_config
from model_patches.log import logger
from tests.quantization.loading import engine_config

BF16, FP32 = torch.bfloat16, torch.float32


class Dequantizing(UnquantizedEmbeddingMethod):
    """vLLM's methods for FP8 need a GPU."""

    def apply(self, layer, x, bias=None):
        return x @ layer.weight.to(x.dtype).T


@pytest.mark.parametrize(
    ("weights", "method", "logits"),
    [(torch.float8_e4m3fn, Dequantizing(), BF16), (BF16, None, FP32)],
    ids=["fp8_weights", "float32_logits"],
)
def test_a_head_of_another_dtype(tmp_path, monkeypatch, weights, method, logits):
    from model_patches.engine.qwen3_5.head import CorexLogitsProcessor

    folder = write_config(tmp_path, text_config("tiny"))
    overrides = {"head_dtype": "float32"} if logits == FP32 else {}
    with set_current_vllm_config(engine_config(folder, dtype="bfloat16", hf_overrides=overrides)):
        processor = CorexLogitsProcessor(24)
        head = ParallelLMHead(24, 16, params_dtype=weights, quant_method=method, disable_tp=True)
    x, weight = torch.randint(-3, 4, (2, 16)).to(BF16), torch.randint(-3, 4, (24, 16)).to(weights)
    head.weight.weight_loader(head.weight, weight)
    lines = []
    monkeypatch.setattr(logger, "info", lambda text, *values: lines.append(text % values))
    paths.taken.clear()
    for _ in range(2):
        found = processor(head, x)
        assert found.dtype == logits and torch.equal(found.double(), x.double() @ weight.double().T)
    assert paths.taken == {("LM head", "vLLM"): 2}
    assert lines == [f"corex-ops: an LM head from {weights} to {logits} runs on vLLM's kernels"]
