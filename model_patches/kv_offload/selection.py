"""Names our offloading spec in the config of each engine that it serves."""

import copy
import logging
from functools import cache, wraps
from typing import TYPE_CHECKING

from model_patches.rules.kv_offload import is_offloading_connector, why_spec_stays_stock

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["SPEC_NAME", "install", "is_offloading_connector", "why_spec_stays_stock"]

SPEC_NAME = "CorexOffloadingSpec"

logger = logging.getLogger("vllm.corex")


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
    if reason := why_spec_stays_stock(config):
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
