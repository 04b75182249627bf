"""Which engines get the worker that plays steady steps, decided by vLLM's real config."""

from types import SimpleNamespace

import pytest
import transformers
from vllm.config import CUDAGraphMode, replace
from vllm.utils.import_utils import resolve_obj_by_qualname

from model_patches import flags
from model_patches.checkpoints import text_config, write_config
from model_patches.engine import rules, verdict
from model_patches.engine.cpu_platform.detection import platform_if_needed
from model_patches.engine.steady.rules import OUR_WORKER, why_steps_are_not_recorded
from tests.quantization.loading import engine_config

STOCK = "vllm.v1.worker.gpu_worker.Worker"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_config(root / "ours", text_config("tiny"))
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(root / "other")
    return root


@pytest.fixture(params=["named", pytest.param("chosen", marks=pytest.mark.gpu)])
def configure(request, models):
    """vLLM's GPU worker is named by the user, on any platform, or chosen by the GPU's platform."""
    worker = {"worker_cls": STOCK} if request.param == "named" else {}

    def configure(model="ours", **options):
        return engine_config(models / model, dtype="bfloat16", **worker | options)

    return configure


@pytest.mark.parametrize("executor", ["uni", "mp"])
def test_the_gpu_worker_becomes_ours(configure, executor):
    config = configure(distributed_executor_backend=executor)
    for each in config, replace(config):
        assert each.parallel_config.worker_cls == OUR_WORKER
    assert issubclass(resolve_obj_by_qualname(OUR_WORKER), resolve_obj_by_qualname(STOCK))


@pytest.mark.parametrize("options", [{"model": "other"}, {"worker_cls": "their.Worker"}])
def test_other_engines_keep_their_worker(configure, options):
    assert configure(**options).parallel_config.worker_cls == options.get("worker_cls", STOCK)


def test_the_flag_keeps_vllms_worker(configure, monkeypatch):
    monkeypatch.setattr(flags, "_USE_COREX_STEADY_STEPS", False)
    assert configure().parallel_config.worker_cls == STOCK


@pytest.mark.skipif(platform_if_needed() is None, reason="needs the CPU platform")
def test_the_cpu_platform_keeps_its_worker(models):
    assert engine_config(models / "ours").parallel_config.worker_cls.endswith(".CorexCpuWorker")


@pytest.mark.parametrize("executor", ["mp", "ray"])
def test_without_our_worker_the_log_says_that_drafts_read_the_whole_head(configure, executor):
    parallel = configure().parallel_config
    parallel.distributed_executor_backend = executor
    config = SimpleNamespace(
        parallel_config=parallel,
        speculative_config=SimpleNamespace(method="mtp"),
        device_config=SimpleNamespace(device=SimpleNamespace(type="cuda")),
    )
    line = "each draft reads the whole LM head: the executor is ray"
    assert verdict.whole_draft_head(config) == (line if executor == "ray" else None)


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [
        ("tensor_parallel_size", None),
        ("pipeline_parallel_size", "pipeline stages hand each step on"),
        ("data_parallel_size", "data-parallel ranks agree on each step"),
    ],
)
def test_which_ranks_record_their_steps(configure, ranks, reason):
    config = configure(distributed_executor_backend="mp")
    setattr(config.parallel_config, ranks, 2)
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    assert why_steps_are_not_recorded(config, has_stock_gdn=False) == reason


@pytest.mark.parametrize(
    ("chips", "is_stock"),
    [
        ((86, 89), False),
        ((86, 120), False),
        ((75, 86), True),
        ((90, 80), True),
        ((90, 90, 75), False),
    ],
)
def test_two_ranks_on_unlike_gpus_keep_vllms_layers(configure, monkeypatch, chips, is_stock):
    config = configure()
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = 2
    cards = {"is_cuda": lambda: True, "get_device_capability": lambda i: divmod(chips[i], 10)}
    monkeypatch.setattr(rules, "current_platform", SimpleNamespace(**cards))
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(chips))
    reasons = ["the ranks' GPUs have different defaults"] * is_stock
    assert rules.reasons_to_stay_stock(config) == reasons
