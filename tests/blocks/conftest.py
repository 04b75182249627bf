import pytest

from model_patches import flags, paths
from model_patches.log import logger


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    for name, flag in flags.FLAGS.items():
        monkeypatch.setattr(flags, name, flag.default)
    monkeypatch.setattr(paths, "_reported", set())
    paths.taken.clear()


@pytest.fixture
def warned(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "log", lambda _, text, *args: messages.append(text % args))
    return messages
