import torch

from tests.blocks.layers import random_model
from tests.manual import examples
from tests.tensors import Maker


def test_the_example_gives_transformers_result(device):
    (code,) = examples("blocks.md")
    assert len(code.splitlines()) <= 20
    exec(code, names := {})
    model = random_model("odd", device, torch.float32)
    x, theirs = Maker(device, torch.float32)(9, model.config.hidden_size), model.layers[0]
    layer = names["Layer"](theirs, model.config.rms_norm_eps)
    actual = torch.cat([sum(layer(piece)) for piece in x.split([7, 1, 1])])
    expected = theirs(x[None], position_embeddings=None)[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
