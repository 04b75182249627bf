"""The drafting engine without a GPU."""

from tests.engine import interpreter  # isort: skip
from tests.engine import replayer
from tests.engine.drafting_probe import DraftingProbe


class InterpretedProbe(DraftingProbe):
    def __init__(self, model, options):
        interpreter.install()
        replayer.install()
        super().__init__(model, options)
