"""Names our offloading spec in the config of each engine that it serves."""

import copy
import logging
from functools import cache, wraps
from typing import TYPE_CHECKING

from model_patches import flags

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

SPEC_NAME = "CorexOffloadingSpec"
_MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_FLAG = flags.FLAGS["_USE_COREX_BLOCK_MAJOR_KV_TRANSFER"]

logger = logging.getLogger("vllm.corex")


def is_offloading_connector(transfer: "KVTransferConfig") -> bool:
    """Whether the connector is vLLM's own for offloading, and not another of that name."""
    return transfer.kv_connector == "OffloadingConnector" and not transfer.kv_connector_module_path


def _why_spec_stays_stock(config: "VllmConfig") -> str | None:
    transfer = config.kv_transfer_config
    if not flags._USE_COREX_BLOCK_MAJOR_KV_TRANSFER:
        return f"{_FLAG.variable} is off"
    if not is_offloading_connector(transfer):
        module = transfer.kv_connector_module_path or "vLLM"
        return f"the connector is {transfer.kv_connector}, from {module}"
    if "spec_name" in transfer.kv_connector_extra_config:
        return f"the spec {transfer.kv_connector_extra_config['spec_name']} was chosen"
    if config.model_config.hf_config.model_type not in _MODEL_TYPES:
        return "the model is not a Qwen3.5"
    return None


@cache  # vLLM builds an engine's config several times.
def _say_vllm_copies(reason: str) -> None:
    logger.info("corex-ops: KV offload stays on vLLM's copy: %s", reason)


def _choose_spec(config: "VllmConfig") -> None:
    transfer = config.kv_transfer_config
    if transfer is None or config.model_config is None:
        return
    was_given_a_size = config.cache_config.kv_offloading_size is not None
    if not (was_given_a_size or transfer.has_connector("OffloadingConnector")):
        return
    if transfer.get_from_extra_config("spec_name", None) == SPEC_NAME:
        return
    if reason := _why_spec_stays_stock(config):
        _say_vllm_copies(reason)
        return
    # The caller may pass the same object to an engine for another model.
    config.kv_transfer_config = ours = copy.copy(transfer)
    ours.kv_connector_extra_config = transfer.kv_connector_extra_config | {"spec_name": SPEC_NAME}


@cache
def install() -> None:
    """Registers the spec in this process. The config carries the choice to the others."""
    from vllm.config import VllmConfig
    from vllm.v1.kv_offload.factory import OffloadingSpecFactory

    OffloadingSpecFactory.register_spec(SPEC_NAME, "model_patches.kv_offload.spec", SPEC_NAME)

    # This method turns --kv-offloading-size into a connector. vLLM's hooks for a config all run
    # before it, and belong to a platform or a model.
    resolve_connector = VllmConfig._post_init_kv_transfer_config

    @wraps(resolve_connector)
    def resolve_connector_and_spec(config: "VllmConfig") -> None:
        resolve_connector(config)
        _choose_spec(config)

    VllmConfig._post_init_kv_transfer_config = resolve_connector_and_spec
