"""Has ModelOpt, llm-compressor and AutoRound each quantize a whole tiny model.

It leaves their checkpoints in the folder that it is given, for `corex-ops verify`, and writes
checkpoint_samples.safetensors: one matrix of each, with its config. Run it where nvidia-modelopt
0.49.0, llmcompressor 0.15.0 and auto-round 0.16.1 are installed. The suite does not need them.
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path

import modelopt.torch.quantization as modelopt
import torch
import transformers
from auto_round import AutoRound
from llmcompressor import model_free_ptq
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import save_file

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests.engine.variants import weights_of

MODULE = "model.layers.1.mlp.shared_expert.up_proj"
SIZES = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 3}
SIZES |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 32}
PLAIN = "embed_tokens", "lm_head", "conv1d", "norm", "mlp.gate", "expert_gate", "in_proj_[ab]"


def with_modelopt(recipe, source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    modelopt.quantize(model, recipe, lambda model: model(torch.randint(500, (2, 32))))
    export_hf_checkpoint(model, export_dir=folder)


def mixed_recipe():
    """NVIDIA's for Qwen3.6, but for the KV cache."""
    recipe, fp8 = copy.deepcopy(modelopt.NVFP4_DEFAULT_CFG), {"num_bits": (4, 3), "axis": None}
    for modules in "*self_attn.*_proj*", "*in_proj_qkv*", "*in_proj_z*", "*out_proj*":
        for part in "weight", "input":
            recipe["quant_cfg"].append({"quantizer_name": f"{modules}{part}_quantizer", "cfg": fp8})
    recipe["quant_cfg"] += [
        {"quantizer_name": "*lm_head*weight_quantizer", "enable": True},
        {"quantizer_name": "*mlp*input_quantizer*", "enable": False},
    ]
    return recipe


def with_llm_compressor(scheme, source, folder):
    ignore = [f"re:.*{module}$" for module in PLAIN]
    model_free_ptq(source, folder, scheme=scheme, ignore=ignore, device="cpu")


def with_auto_round(packing, symmetric, source, folder):
    options = {"iters": 0, "disable_opt_rtn": True, "group_size": 32, "sym": symmetric}
    rounding = AutoRound(str(source), scheme="W4A16", device_map="cpu", **options)
    rounding.quantize_and_save(str(folder), format=packing)
    if (folder / "model.safetensors").exists():  # Then the index is a copy of the source's.
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)


WRITERS = {
    "modelopt_nvfp4": partial(with_modelopt, modelopt.NVFP4_DEFAULT_CFG),
    "modelopt_mixed": partial(with_modelopt, mixed_recipe()),
    "modelopt_fp8": partial(with_modelopt, modelopt.FP8_DEFAULT_CFG),
    "modelopt_fp8_rows": partial(with_modelopt, modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    "compressor_nvfp4": partial(with_llm_compressor, "NVFP4A16"),
    "compressor_fp8_rows": partial(with_llm_compressor, "FP8_DYNAMIC"),
    "autoround_gptq": partial(with_auto_round, "auto_round:auto_gptq", True),
    "autoround_awq": partial(with_auto_round, "auto_round:auto_awq", False),
    "autoround_zeros": partial(with_auto_round, "auto_round:gptqmodel", False),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    root, config = Path(sys.argv[1]), text_config("tiny", **SIZES)
    source = write_random_checkpoint(root / "plain", config, dtype=torch.bfloat16)
    samples, configs = {"plain": weights_of(source)[f"{MODULE}.weight"]}, {}
    for name, write in WRITERS.items():
        write(source, root / name)
        (file,) = (root / name).rglob("config.json")
        tensors = weights_of(file.parent)
        samples |= {f"{name}/{k}": t for k, t in tensors.items() if k.startswith(MODULE)}
        whole = json.loads(file.read_text())
        configs[name] = json.dumps([whole["quantization_config"], sorted(tensors)])
    save_file(samples, Path(__file__).with_name("checkpoint_samples.safetensors"), configs)
