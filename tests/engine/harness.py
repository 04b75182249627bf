"""Starts real engines on the best device present, and scores their tokens with transformers."""

import os
import random
from pathlib import Path

import torch
import transformers
from PIL import Image

from model_patches import flags
from model_patches.checkpoints import text_config
from model_patches.tools.compare.process import run_side
from model_patches.tools.compare.transformers_engine import TransformersEngine

ON_GPU = torch.cuda.is_available()
ROOT = Path(__file__).parents[2]
PROBE, BATCH_PROBE = "tests.engine.probe:Probe", "tests.engine.batch_probe:BatchProbe"
FORGET = ("set_flags", {"values": {}})  # the cached prompts and the paths taken
IMAGE_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
EVERY_FLAG_OFF = {flag.variable: "0" for name, flag in flags.FLAGS.items() if name != "_USE_COREX"}
FUSED_OPS = {"corex.fused_moe", "corex.gdn_replay", "corex.linear", "corex.attention_prefill"}
PLAIN_STATE_OPS = FUSED_OPS - {"corex.gdn_replay"} | {"corex.gdn_decode"}
INVARIANT_OPS = {
    f"corex.{op}, invariant" for op in ("linear", "fused_moe", "gdn_prefill", "paged_attention")
}

# Small enough for a dozen engines to share a GPU.
MODEST = {"max_model_len": 4096, "max_num_seqs": 24}
if ON_GPU:
    MODEST |= {"gpu_memory_utilization": 0.04, "kv_cache_memory_bytes": 1 << 30}
    MODEST |= {"additional_config": {"gdn_prefill_backend": "triton"}}
else:
    MODEST |= {"kv_cache_memory_bytes": 1 << 28}  # Each rank fills its cache with zeros.
# vLLM's Triton kernels would multiply float32 as TF32.
ENVIRONMENT = {"TRITON_F32_DEFAULT": "ieee", "VLLM_COREX_STRICT": "1"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
if not ON_GPU:  # As on a GPU, which CI lacks.
    ENVIRONMENT["VLLM_USE_COREX_GDN_REPLAY"] = "1"
if not ON_GPU and os.environ.get("OMP_NUM_THREADS") == "1":
    # A spawned worker spends most of a test importing vLLM. With one thread a forked one is safe.
    ENVIRONMENT["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


def float32_config(**sizes):
    """A tiny model. On a GPU vLLM's float32 router needs CuTe DSL if 8 divides the hidden size."""
    odd = {"hidden_size": 250, "experts_implementation": "eager"} if ON_GPU else {}
    return text_config("tiny", **odd | sizes)


def dense_config(**sizes):
    """The 27B's kind, at the tiny model's size."""
    names = "vocab_size", "max_position_embeddings", "hidden_size", "num_hidden_layers"
    names += "num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"
    tiny = {name: text_config("tiny")[name] for name in names}
    return text_config("27B", **tiny) | {"num_key_value_heads": 2, "intermediate_size": 352} | sizes


def run_engine(folder, calls, *, side="plugin", environment=None, engine=PROBE, **options):
    """The calls' results, the names of our ops that ran on each rank, and the log."""
    if ON_GPU and "quantization_config" not in Path(folder, "config.json").read_text():
        # vLLM's own layers would download FlashInfer's experts.
        options = {"moe_backend": "triton"} | options
    (*results, ranks), log = run_side(
        side,
        folder,
        MODEST | {"enable_trace_replay": True} | options,
        [*calls, ("paths_taken", {})],
        environment=ENVIRONMENT | (environment or {}),
        engine=engine,
    )
    ops = [{name for _, name, _ in rank if name.startswith("corex.")} for rank in ranks]
    return results, ops, log


def sequences(*lengths, seed=0):
    chance = random.Random(seed)
    return [chance.choices(range(250), k=length) for length in lengths]


def write_image(path):
    Image.radial_gradient("L").resize((192, 128)).convert("RGB").save(path)
    return str(path)


class Truth:
    """The errors of log-probabilities against transformers in float32."""

    def __init__(self, folder):
        self.folder, self.engine = folder, TransformersEngine(str(folder), {"dtype": "float32"})

    def errors(self, tokens, logprobs, **inputs):
        (expected,) = self.engine.score([tokens], 0, **inputs)
        return (torch.tensor(logprobs) - torch.tensor(expected[-len(logprobs) :])).abs()

    @torch.no_grad()
    def hidden_states(self, tokens):
        """What enters each layer, and then what leaves the last norm."""
        ids = torch.tensor([tokens], device=self.engine.device)
        return torch.cat(self.engine.model(ids, output_hidden_states=True).hidden_states).cpu()

    def of_scores(self, batch, scores):
        return torch.cat([self.errors(*pair) for pair in zip(batch, scores, strict=True)])

    def of_answers(self, answers):
        return torch.cat([self.of_answer(answer) for answer in answers])

    def of_answer(self, answer, image=None):
        inputs = {}
        if image:
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
            inputs = dict(processor.image_processor(Image.open(image), return_tensors="pt"))
            is_image = torch.tensor([answer["tokens"]]) == processor.image_token_id
            assert is_image.sum() > 4
            inputs["mm_token_type_ids"] = is_image.int()
            inputs = {name: value.to(self.engine.device) for name, value in inputs.items()}
        return self.errors(answer["tokens"], answer["logprobs"], **inputs)
