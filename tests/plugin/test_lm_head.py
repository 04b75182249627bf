"""The heads that our kernel cannot take go to vLLM's own, and say so."""

from types import SimpleNamespace

import pytest
import torch

from model_patches import paths

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize(("weights", "logits"), [(torch.float8_e4m3fn, BF16), (BF16, FP32)])
def test_a_head_of_another_dtype(monkeypatch, weights, logits):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    from model_patches.engine.qwen3_5.head import CorexLogitsProcessor

    class Dequantizing(UnquantizedEmbeddingMethod):
        def apply(self, layer, x, bias=None):
            return x @ layer.weight.to(x.dtype).T

    with set_current_vllm_config(VllmConfig()):
        processor = CorexLogitsProcessor(24)
    processor.head_dtype, lines = logits, []
    monkeypatch.setattr(paths.logger, "info", lambda text, *values: lines.append(text % values))
    x, weight = torch.randint(-3, 4, (2, 16)).to(BF16), torch.randint(-3, 4, (24, 16)).to(weights)
    head = SimpleNamespace(weight=weight, quant_method=Dequantizing(), tp_size=1)
    paths.taken.clear()
    for _ in range(2):
        assert torch.equal(processor(head, x), (x.double() @ weight.double().T).to(logits))
    assert paths.taken == {("LM head", "vLLM"): 2}
    assert lines == [f"corex-ops: an LM head from {weights} to {logits} runs on vLLM's kernels"]
