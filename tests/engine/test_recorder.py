"""A recording with collectives in it. Without a GPU a graph is a list of the ops that it saw."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.distributed.parallel_state import GroupCoordinator

from model_patches.engine.steady import graphs


class _Capture(TorchDispatchMode):
    graph = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if self.graph is not None:
            self.graph.append(lambda: result.copy_(op(*args, **kwargs or {})))
        return result


class _Graph(list):
    def capture_begin(self, *_, **__):
        assert _Capture.graph is None
        _Capture.graph = self

    def capture_end(self):
        _Capture.graph = None

    def replay(self):
        for op in self:
            op()


@pytest.fixture
def recorder(device, monkeypatch):
    if device.type == "cuda":
        import vllm._custom_ops  # noqa: F401  It has the op behind a weak reference.
    else:
        stand_ins = {"CUDAGraph": _Graph, "Stream": list, "graph_pool_handle": list}
        for name, value in (stand_ins | {"stream": lambda _: _Capture()}).items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(graphs, "no_waits", nullcontext)
        monkeypatch.setattr(graphs, "weak_ref_tensor", lambda tensor: tensor)
    return graphs.Recorder()


def group_of(ranks, calls):
    """Every other rank has this one's tensor."""

    def all_reduce(part):
        calls.append("reduce")
        return ranks * part

    def all_gather(part, dim):
        calls.append("gather")
        return torch.cat([part] * ranks, dim)

    group = object.__new__(GroupCoordinator)
    group.world_size, group.use_custom_op_call = ranks, False
    group.device_communicator = SimpleNamespace(all_reduce=all_reduce, all_gather=all_gather)
    return group


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives_run_only_when_it_is_played(device, recorder, ranks):
    calls, kept, x = [], [], torch.zeros(2, 4, device=device)
    group = group_of(ranks, calls)

    def step():
        return group.all_gather(group.all_gather(group.all_reduce(x + 1) * 2, 0).square()) - 3

    step()  # CUDA loads a kernel at its first launch.
    expected_calls, calls[:] = calls[:], []
    recording = recorder.record(lambda: kept.append(step()))
    assert not calls
    for _ in range(2):
        x.normal_()
        graphs.play(recording)
        assert calls == expected_calls
        assert torch.equal(kept[0], step())
        calls.clear()


def test_a_rank_that_cannot_record_has_made_no_call(device, recorder):
    calls = []
    group, x = group_of(2, calls), torch.ones(3, device=device)

    def step():
        group.all_reduce(x)
        raise RuntimeError("it waits for the GPU")

    with pytest.raises(RuntimeError, match="it waits"):
        recorder.record(step)
    assert not calls and group.all_reduce(x).tolist() == [2] * 3
