"""One rank's share of 35B-A3B is a smaller model. On a GPU, each runs on the tuned kernels."""

from itertools import pairwise

import pytest
import torch

import corex_ops
from corex_ops import reference
from model_patches import flags, paths
from model_patches.checkpoints import text_config
from model_patches.dispatch import table
from tests.blocks.layers import Decoder, random_model
from tests.ops.cases import moe_weights
from tests.ops.paged import Batch
from tests.tensors import Maker, assert_close, exact

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("ranks", [2, 4, 8])]

WHOLE = text_config("35B-A3B")
SPLIT = "num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"
SPLIT += "moe_intermediate_size", "shared_expert_intermediate_size"


def test_tensor_parallel_layers(ranks):
    flags._COREX_STRICT = True
    sizes = {name: WHOLE[name] // ranks for name in SPLIT}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 4, "vocab_size": 512}
    model, make = (
        random_model("35B-A3B", "cuda", torch.bfloat16, **sizes),
        Maker("cuda", torch.bfloat16),
    )
    positions, edges = make.ids(64, 3, 200, dtype=torch.int64), [0, 150, 166, 170, *range(173, 201)]
    # An expert that flips early changes all later tokens: one sequence's error varies by a fifth.
    inputs = make(6, 200, WHOLE["hidden_size"])

    def in_blocks(x):
        decoder = Decoder(model)
        return torch.cat([decoder(x[a:b], positions[:, a:b]) for a, b in pairwise(edges)])

    def in_transformers(x):
        out = model(inputs_embeds=x[None], position_ids=positions[:, None], use_cache=False)
        return out.last_hidden_state[0]

    ours, theirs = (torch.stack([run(x) for x in inputs]) for run in (in_blocks, in_transformers))
    model.float()
    truth = torch.stack([in_transformers(x) for x in inputs.float()])
    for rows in slice(173), slice(173, None):
        error, their_error = ((out - truth)[:, rows].abs().median() for out in (ours, theirs))
        assert error <= 1.25 * their_error
    ran = {path for _, path in paths.taken}
    assert ran >= {
        "corex.fused_moe",
        table.GROUPED_MOE.name,
        "corex.gdn_decode",
        "corex.gdn_prefill",
    }
    assert not paths._reported, "a step missed its tensor-core kernel"


def test_attention_with_fewer_kv_heads_than_ranks(ranks):
    sizes = 1, WHOLE["num_attention_heads"] // ranks, 544, WHOLE["head_dim"]
    batch = Batch(
        Maker("cuda", torch.bfloat16), [1, 4, 300], [2000, 700, 900], "interleaved", *sizes
    )
    assert_close(corex_ops.paged_attention(**batch.arguments)[0], batch.expected()[0])


@pytest.mark.parametrize("tokens", [0, 1, 4, 64])
def test_expert_parallel_experts(ranks, tokens):
    make, experts, hidden = (
        Maker("cuda", torch.bfloat16),
        WHOLE["num_experts"],
        WHOLE["hidden_size"],
    )
    own, width = experts // ranks, WHOLE["moe_intermediate_size"]
    weights = moe_weights(make, hidden, width, own, width // ranks)
    weights["router"] = make.matrix(experts, hidden)
    arguments = [make(tokens, hidden), *weights.values(), WHOLE["num_experts_per_tok"], True]
    wide = exact(arguments)
    for first in range(0, experts, own):
        expected = reference.fused_moe(*wide, first_expert=first)
        assert_close(corex_ops.fused_moe(*arguments, first_expert=first), expected)
