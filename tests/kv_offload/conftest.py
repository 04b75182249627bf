import logging

import pytest
from vllm.v1.kv_offload.cpu import spec

from model_patches import flags, paths
from tests.kv_offload.without_gpu import stand_in_for_cuda


@pytest.fixture
def offloading(device, monkeypatch):
    """The device, with vLLM's offloading able to run on it in one process. Fallbacks raise."""
    monkeypatch.setattr(spec, "_all_workers_barrier", lambda: None)
    monkeypatch.setattr(flags, "_COREX_STRICT", True)
    if device.type == "cpu":
        stand_in_for_cuda(monkeypatch)
    paths.taken.clear()
    return device


@pytest.fixture
def log(monkeypatch, caplog):
    """The plugin's own lines."""
    caplog.set_level(logging.INFO, paths.logger.name)
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(paths.logger, "handlers", [handler])
    monkeypatch.setattr(paths, "_reported", set())
    return lines
