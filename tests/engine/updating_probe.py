"""An engine whose weights are replaced while it runs, as a trainer replaces them."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.engine.stepping_probe import SteppingProbe


def _load_directly(folder, model):
    device = str(next(model.parameters()).device)
    for file in Path(folder).glob("*.safetensors"):
        model.load_weights(load_file(file, device=device).items())


def _addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


class UpdatingProbe(SteppingProbe):
    def _forget_old_results(self):
        """vLLM leaves this to whoever changes the weights."""
        self.llm.llm_engine.reset_encoder_cache()
        assert self.llm.reset_prefix_cache()

    def reload(self, folder):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        self._forget_old_results()

    def load_directly(self, folder):
        """Runs none of vLLM's hooks, which could otherwise refresh a derived table."""
        with torch.no_grad():
            self.llm.apply_model(partial(_load_directly, folder))
        self._forget_old_results()

    def sleep_and_wake(self, level, folder=None):
        """Level 2 discards the weights, so it needs a `folder` of new ones."""
        self.llm.sleep(level)
        assert self.llm.llm_engine.is_sleeping()
        if folder:
            self.llm.wake_up(["weights"])
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        self.llm.wake_up()
        assert not self.llm.llm_engine.is_sleeping()

    def addresses(self):
        return self.llm.apply_model(_addresses)[0]
