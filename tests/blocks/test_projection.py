"""Two plain weights by cuBLAS, of which the second has a stream of its own."""

import pytest
import torch

from model_patches import paths
from model_patches.blocks.projection import project
from model_patches.capture import no_waits
from model_patches.dispatch import table
from tests.tensors import Maker, assert_close


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [200, 300])
def test_a_graph_waits_for_both_products(tokens):
    make = Maker("cuda", torch.bfloat16)
    x, weights = make(tokens, 512), [make.matrix(512, 512), make.matrix(64, 512)]

    def layers():
        hidden, seen = x, []
        for _ in range(3):
            (wide, narrow), _ = project(hidden, weights)
            seen.append((hidden.clone(), torch.cat([wide, narrow], 1)))
            hidden = wide
        return seen

    layers()
    assert paths.taken["projections", table.LINEAR.name] == 3
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), no_waits():
        seen = layers()
    for _ in range(3):
        x.copy_(make(tokens, 512))
        graph.replay()
        for hidden, both in seen + layers():
            assert_close(both, hidden.double() @ torch.cat(weights).double().T)
