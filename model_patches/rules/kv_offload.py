"""Whose copy serves KV offloading."""

from typing import TYPE_CHECKING

from model_patches import flags

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

_MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_FLAG = flags.FLAGS["_USE_COREX_BLOCK_MAJOR_KV_TRANSFER"]


def is_offloading_connector(transfer: "KVTransferConfig") -> bool:
    """Whether the connector is vLLM's own for offloading, and not another of that name."""
    return transfer.kv_connector == "OffloadingConnector" and not transfer.kv_connector_module_path


def why_spec_stays_stock(config: "VllmConfig") -> str | None:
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
