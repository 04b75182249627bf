"""Which of vLLM's batches our attention layer takes in one op, and with what."""

from types import SimpleNamespace

import pytest
import torch

from model_patches.checkpoints import text_config, write_config

pytest.importorskip("vllm.config")


@pytest.mark.parametrize(
    ("drafts", "counts", "tokens", "queries", "is_one_op"),
    [
        (0, [1, 1, 0], 3, 1, True),
        (0, [1, 3], 4, 1, False),
        (3, [1, 1], 2, 1, True),
        (3, [4, 2, 0], 12, 4, True),
        (3, [4, 4, 30], 38, 4, False),
        (15, [8, 8], 16, 8, True),
        (40, [41], 41, 32, False),
    ],
)
def test_drafts_are_decodes(tmp_path, drafts, counts, tokens, queries, is_one_op):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    from model_patches.engine.qwen3_5.attention import CorexAttention
    from tests.quantization.loading import engine_config

    config = engine_config(write_config(tmp_path, text_config("tiny")), kv_cache_dtype="fp8")
    with set_current_vllm_config(config):
        layer = CorexAttention(4, 32, 1.0, 2, cache_config=config.cache_config, prefix="layer")
    assert layer.query_quant is None
    layer.kv_cache = torch.zeros((1, 2, 64, 64), dtype=torch.uint8)
    slots, lengths = torch.arange(tokens), torch.tensor(counts)
    common = SimpleNamespace(
        causal=True,
        num_actual_tokens=tokens,
        max_query_len=max(counts),
        max_seq_len=64,
        query_start_loc=torch.tensor([0, *counts]).cumsum(0),
        seq_lens=lengths,
        block_table_tensor=torch.zeros_like(lengths)[:, None],
        slot_mapping=slots,
    )
    drafting = SimpleNamespace(num_speculative_tokens=drafts)
    batch = layer.attn_backend.get_builder_cls()(None, [], drafting, "cpu").build(0, common)
    with set_forward_context({"layer": batch}, config, slot_mapping={"layer": slots}):
        decode = layer.as_decode(tokens)
    assert (batch.decode_queries, decode is not None) == (queries, is_one_op)
    if decode:
        assert decode.queries == queries and decode.key_cache.dtype == torch.float8_e4m3fn
        assert decode.scales.key_scale is layer._k_scale
        assert decode.scales.value_scale is layer._v_scale
