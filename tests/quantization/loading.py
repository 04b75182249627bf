"""Loads a checkpoint into our model with vLLM's own loaders, in this process and with no engine."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from vllm import EngineArgs, distributed
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from corex_ops.formats import QuantizedWeight, dequantize
from model_patches.checkpoints import text_config
from model_patches.engine.quantization.methods import CorexExpertsMethod, CorexLinearMethod
from model_patches.plugin import register


def narrow_config(width=128, **sizes):
    """One layer of each kind."""
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 3}
    return text_config("tiny", **widths | layers | sizes)


def engine_config(folder, **options):
    register()
    defaults = {"dtype": "float32", "max_model_len": 256, "skip_tokenizer_init": True}
    return EngineArgs(model=str(folder), **defaults | options).create_engine_config()


@contextmanager
def as_last_rank(config):
    """Loading needs no collective, so a group of one can stand in for a larger one."""
    parallel = config.parallel_config
    tensor, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    groups = {distributed.get_tp_group(): tensor, distributed.get_pp_group(): stages}
    if config.model_config.is_moe:
        groups[distributed.get_ep_group()] = tensor
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        for group, size in groups.items():
            last = {"rank_in_group": size - 1, "ranks": [*range(1, size), 0]}
            stack.enter_context(mock.patch.multiple(group, world_size=size, **last))
        yield


def load(folder, **options):
    config = engine_config(folder, **options)
    with as_last_rank(config):
        return get_model(vllm_config=config)


def load_drafter(folder):
    # The CPU platform refuses speculation, which does not change how a drafter loads.
    config = engine_config(folder)
    config.speculative_config = SpeculativeConfig(
        method="mtp",
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    with as_last_rank(config):
        draft = config.speculative_config.draft_model_config
        return get_model(vllm_config=config, model_config=draft)


def weights_held(model):
    """Each parameter but the KV cache's scales, or the quantized weight whose values it is."""
    held = {name: p for name, p in model.named_parameters() if ".self_attn.attn." not in name}
    for name, module in model.named_modules():
        method, found = getattr(module, "quant_method", None), {}
        if isinstance(method, CorexLinearMethod):
            found = {"weight": method.weight_of(module)}
        elif isinstance(method, CorexExpertsMethod):
            found = dict(zip(("w13_weight", "w2_weight"), method.weights_of(module), strict=True))
        for leaf, weight in found.items():
            held[f"{name}.{leaf}"] = weight
            del held[f"{name}.{leaf}_scale"]
            held.pop(f"{name}.{leaf}_zero_point", None)
    return held


def quantized_modules(model):
    """The last names of the modules that are held quantized."""
    held = weights_held(model).items()
    return {name.split(".")[-2] for name, weight in held if isinstance(weight, QuantizedWeight)}


def assert_same_weights(model, twin):
    held, expected = weights_held(model), weights_held(twin)
    assert held.keys() == expected.keys()
    for name, weight in expected.items():
        assert torch.equal(dequantize(held[name], weight.dtype), weight), name
