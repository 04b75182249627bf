"""Which engines get the worker that plays steady steps, decided by vLLM's real config."""

import dataclasses

import pytest
import transformers
from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from model_patches import flags
from model_patches.checkpoints import text_config, write_config
from model_patches.engine.steady.rules import OUR_WORKER
from model_patches.plugin import register

STOCK = "vllm.v1.worker.gpu_worker.Worker"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    register()
    root = tmp_path_factory.mktemp("models")
    write_config(root / "ours", text_config("tiny"))
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(root / "other")
    options = {"skip_tokenizer_init": True, "max_model_len": 512}
    return {folder.name: ModelConfig(str(folder), **options) for folder in root.iterdir()}


@pytest.fixture
def configure(models, monkeypatch):
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)

    def configure(model="ours", **parallel):
        parallel = ParallelConfig(**{"worker_cls": STOCK} | parallel)
        return VllmConfig(models[model], parallel_config=parallel)

    return configure


def test_a_lone_gpu_worker_becomes_ours(configure):
    config = configure()
    for each in config, dataclasses.replace(config):
        assert each.parallel_config.worker_cls == OUR_WORKER
    assert issubclass(resolve_obj_by_qualname(OUR_WORKER), resolve_obj_by_qualname(STOCK))


@pytest.mark.parametrize(
    "options",
    [{"model": "other"}, {"worker_cls": "their.Worker"}, {"distributed_executor_backend": "mp"}],
)
def test_other_engines_keep_their_worker(configure, options):
    assert configure(**options).parallel_config.worker_cls == options.get("worker_cls", STOCK)


def test_the_flag_keeps_vllms_worker(configure, monkeypatch):
    monkeypatch.setattr(flags, "_USE_COREX_STEADY_STEPS", False)
    assert configure().parallel_config.worker_cls == STOCK
