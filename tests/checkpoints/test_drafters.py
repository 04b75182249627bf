"""Random drafters. `tests/engine/test_drafts.py` has vLLM load them."""

from math import prod

import pytest

from model_patches.checkpoints import text_config
from model_patches.checkpoints.drafters import _shapes, drafter_config


def test_dflash_has_the_published_size():
    config = drafter_config("dflash", text_config("35B-A3B"))
    assert config["dflash_config"]["target_layer_ids"] == [1, 10, 19, 28, 37]
    assert 2 * sum(map(prod, _shapes(config).values())) / 2**20 == pytest.approx(905, abs=1)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="no random 'medusa' drafter; choose dflash or eagle3"):
        drafter_config("medusa", text_config("tiny"))
