"""The drafting engine without a GPU."""

from tests.engine import interpreter  # isort: skip
from tests.engine import replayer
from tests.engine.batch_probe import BatchProbe
from tests.engine.drafting_probe import DraftingProbe


class InterpretedProbe(DraftingProbe, BatchProbe):
    def __init__(self, model, options):
        interpreter.install()
        replayer.install()
        super().__init__(model, options)
