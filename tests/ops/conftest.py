import pytest
import torch

import corex_ops
from corex_ops import reference


@pytest.fixture(autouse=True)
def nan_in_uninitialised_memory(request):
    """In this mode torch fills every new tensor, so an element that no kernel wrote shows."""
    can_fill_fp8 = torch.__version__ >= "2.4"
    if not can_fill_fp8 or any(map(request.node.get_closest_marker, ("overlapping", "large"))):
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[corex_ops, reference], ids=["kernel", "reference"])
def ops(request):
    return request.param
