"""Which engines get our offloading spec, decided by vLLM's real config."""

import dataclasses
import subprocess
import sys

import pytest
import transformers
from vllm.config import CacheConfig, KVTransferConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from model_patches import flags
from model_patches.checkpoints import text_config, write_config
from model_patches.cpu_platform import platform
from model_patches.kv_offload import selection
from model_patches.kv_offload.spec import CorexOffloadingSpec
from model_patches.plugin import register
from model_patches.rules.engine import why_attention_stays_stock


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    register()
    root = tmp_path_factory.mktemp("models")
    write_config(root / "MoE", text_config("tiny"))
    write_config(root / "dense, with vision", text_config("27B"), vision=True)
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(root / "other")
    options = {"skip_tokenizer_init": True, "max_model_len": 512}
    return {folder.name: ModelConfig(str(folder), **options) for folder in root.iterdir()}


@pytest.fixture
def configure(models, monkeypatch):
    monkeypatch.setattr(platform, "refuse_unsupported", lambda _: None)
    selection._say_vllm_copies.cache_clear()

    def configure(model="MoE", size=None, transfer=None):
        cache = CacheConfig(kv_offloading_size=size)
        return VllmConfig(models[model], cache_config=cache, kv_transfer_config=transfer)

    return configure


def connector(name="OffloadingConnector", module=None, **extra):
    return KVTransferConfig(
        kv_connector=name,
        kv_role="kv_both",
        kv_connector_module_path=module,
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 30} | extra,
    )


def spec_of(config):
    return OffloadingSpecFactory.get_spec_cls(config.kv_transfer_config.kv_connector_extra_config)


@pytest.mark.parametrize("model", ["MoE", "dense, with vision"])
def test_either_way_to_turn_offloading_on_selects_ours(configure, log, model):
    for config in configure(model, size=1), configure(model, transfer=connector()):
        assert spec_of(config) is spec_of(dataclasses.replace(config)) is CorexOffloadingSpec
        assert config.kv_transfer_config.get_from_extra_config("cpu_bytes_to_use", 0) == 1 << 30
    assert not log


def test_without_offloading_nothing_changes(configure, log):
    assert configure().kv_transfer_config is None
    other = connector("ExampleConnector")
    assert configure(transfer=other).kv_transfer_config is other
    assert not log


def test_the_callers_config_can_still_serve_another_model(configure):
    transfer = connector()
    assert spec_of(configure(transfer=transfer)) is CorexOffloadingSpec
    assert spec_of(configure("other", transfer=transfer)).__name__ == "CPUOffloadingSpec"


CHILD = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize(
    ("model", "flag", "transfer", "reason"),
    [
        ("other", True, connector(), "not a Qwen3.5"),
        ("MoE", False, connector(), "VLLM_USE_COREX_BLOCK_MAJOR_KV_TRANSFER is off"),
        ("MoE", True, connector(spec_name="CPUOffloadingSpec"), "CPUOffloadingSpec was chosen"),
        ("MoE", True, connector(spec_name="TieringOffloadingSpec"), "was chosen"),
        ("MoE", True, connector("MultiConnector", connectors=[CHILD]), "is MultiConnector"),
        ("MoE", True, connector(module=OffloadingConnector.__module__), "from vllm.distributed"),
    ],
)
def test_what_stays_on_vllms_copy_is_untouched_and_said_once(
    configure, monkeypatch, log, model, flag, transfer, reason
):
    monkeypatch.setattr(flags, "_USE_COREX_BLOCK_MAJOR_KV_TRANSFER", flag)
    monkeypatch.setattr(flags, "_COREX_STRICT", True)
    extra = dict(transfer.kv_connector_extra_config)
    config = dataclasses.replace(configure(model, transfer=transfer))
    assert config.kv_transfer_config.kv_connector_extra_config == extra
    (line,) = log
    assert "stays on vLLM's copy" in line and reason in line


def test_loaded_in_the_parent_only(configure):
    """A spawned scheduler or worker has only the config and the entry point."""
    extra = configure(size=1).kv_transfer_config.kv_connector_extra_config
    code = (
        "from vllm.plugins import load_general_plugins\n"
        "from vllm.v1.kv_offload.factory import OffloadingSpecFactory\n"
        "load_general_plugins()\n"
        f"print(OffloadingSpecFactory.get_spec_cls({extra!r}))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert str(CorexOffloadingSpec) in run.stdout, run.stderr


@pytest.mark.parametrize(
    ("transfer", "is_refused"),
    [
        (connector(), False),
        (connector(spec_name="TieringOffloadingSpec"), False),
        (connector("ExampleConnector"), True),
        (connector("MultiConnector", connectors=[CHILD]), True),
    ],
)
def test_only_the_offloading_connector_allows_our_attention(
    configure, monkeypatch, transfer, is_refused
):
    monkeypatch.setattr("model_patches.rules.engine.why_engine_attends", lambda *_: None)
    reason = why_attention_stays_stock(configure(transfer=transfer))
    assert reason == ("a KV connector is enabled" if is_refused else None)


def test_the_offloading_connector_does_nothing_in_the_hooks_that_our_attention_skips():
    """Neither touches the connector or the layer, so neither fails without them."""
    assert OffloadingConnector.wait_for_layer_load(None, None) is None
    assert OffloadingConnector.save_kv_layer(None, None, None, None) is None
