"""Run by test_stock_engine.py: generates with the model in argv[1] and writes JSON to argv[2]."""

import json
import sys
from pathlib import Path

from PIL import Image
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams


def summary(output):
    prompt, completion = output.prompt_token_ids, output.outputs[0]
    tokens = [*prompt, *completion.token_ids]
    scored = (output.prompt_logprobs or [None])[1:] + list(completion.logprobs)
    return {
        "tokens": tokens,
        "new": list(completion.token_ids),
        "text": completion.text,
        "logprobs": [s[t].logprob for s, t in zip(scored, tokens[-len(scored) :], strict=True)],
        "cached": output.num_cached_tokens,
    }


def first_layer_shapes(model):
    layer = model.language_model.model.layers[0]
    return {name: list(weight.shape) for name, weight in layer.named_parameters()}


def main(folder, report):
    llm = LLM(folder, dtype="float32", max_num_batched_tokens=200)

    def generate(prompts, *options):
        defaults = {"temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True}
        params = [SamplingParams(**defaults | each) for each in options]
        return [summary(output) for output in llm.generate(prompts, params, use_tqdm=False)]

    prompts = [[(n + i * i) % 251 for i in range(n)] for n in (1, 5, 130, 450)]
    short, seeded = prompts[1], {"temperature": 1.0, "seed": 7}
    image = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>What is this?",
        "multi_modal_data": {"image": Image.open(Path(report).with_name("image.png"))},
    }
    options = {
        "other_seed": seeded | {"seed": 8},
        "seeded": seeded,
        "top_k": seeded | {"top_k": 1},
        "biased": {"logit_bias": {42: 100.0}},
        "allowed": seeded | {"allowed_token_ids": [3, 4]},
        "min_tokens": {"logit_bias": {42: 100.0}, "stop_token_ids": [42], "min_tokens": 3},
        "penalised": {"allowed_token_ids": [3, 4], "frequency_penalty": 2.0, "max_tokens": 40},
        "choice": {
            "structured_outputs": StructuredOutputsParams(choice=["yes", "no"]),
            "ignore_eos": False,
        },
    }
    results = {
        "platform": type(current_platform).__name__,
        "shapes": llm.apply_model(first_layer_shapes)[0],
        "mixed": generate(prompts, *[{"prompt_logprobs": 0}] * len(prompts)),
        "new_ending": generate([prompts[3][:400] + short], {})[0],
        "image": generate([image], {})[0],
        "seeded_alone": generate([short], seeded)[0],
        **dict(zip(options, generate([short] * len(options), *options.values()), strict=True)),
    }
    Path(report).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
