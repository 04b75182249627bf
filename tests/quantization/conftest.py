import gc
from functools import cache

import pytest

from model_patches.checkpoints import write_random_checkpoint
from model_patches.engine.cpu_platform.detection import platform_if_needed


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Gives the folder of a plain checkpoint with these sizes, written once."""
    from tests.quantization.loading import narrow_config

    @cache
    def write(seed=0, vision=False, **sizes):
        folder = tmp_path_factory.mktemp("plain")
        return write_random_checkpoint(folder, narrow_config(**sizes), seed=seed, vision=vision)

    return write


@pytest.fixture(scope="module")
def worker(source, tmp_path_factory):
    """What a worker of the CPU platform sets up before it loads a model."""
    if platform_if_needed() is None:
        pytest.skip("needs the CPU platform")
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    from model_patches.engine.cpu_platform.worker import use_torch_layers
    from tests.quantization.loading import engine_config

    use_torch_layers()
    store = tmp_path_factory.mktemp("group") / "store"
    with set_current_vllm_config(engine_config(source())):
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()
    gc.freeze()  # vLLM collects garbage twice for each load, which is most of its time here.
    yield
    gc.unfreeze()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
