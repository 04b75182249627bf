"""Requests with images and videos, in the form that each of vLLM and transformers takes.

A request is a dict with a `prompt`, and perhaps `images` and `videos`, given by their shapes.
"""

import numpy as np
import torch
import transformers
from PIL import Image

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
_FRAMES_A_SECOND = 2.0


def _pixels(shape):
    """Noise makes every patch differ, so that one out of place shows."""
    return np.random.default_rng(shape).integers(256, size=(*shape, 3), dtype=np.uint8)


def _images(request):
    return [Image.fromarray(_pixels(shape)) for shape in request.get("images", ())]


def _timing(frames):
    indices = list(range(frames))
    return {"fps": _FRAMES_A_SECOND, "total_num_frames": frames, "frames_indices": indices}


def for_vllm(request):
    if not isinstance(request["prompt"], str):
        return {"prompt_token_ids": request["prompt"]}
    videos = [(_pixels(shape), _timing(shape[0])) for shape in request.get("videos", ())]
    media = {"image": _images(request), "video": videos}
    return {"prompt": request["prompt"], "multi_modal_data": {k: v for k, v in media.items() if v}}


def errors_of(truth, request, answer, **overrides):
    """An answer's errors against transformers, whose processor must also give the same prompt."""
    tokens, logprobs = answer["tokens"], answer["logprobs"]
    prompt, inputs = request["prompt"], {}
    if isinstance(prompt, str):
        media = {"images": _images(request) or None}
        if shapes := request.get("videos"):
            media |= {"videos": [_pixels(shape) for shape in shapes], "do_sample_frames": False}
            media |= {"video_metadata": [_timing(shape[0]) for shape in shapes]}
        processor = transformers.AutoProcessor.from_pretrained(truth.folder)
        inputs = dict(processor(text=[prompt], return_tensors="pt", **media))
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        kinds = inputs["mm_token_type_ids"]
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(logprobs)))
    assert tokens[: -len(logprobs)] == prompt
    inputs = {name: value.to(truth.engine.device) for name, value in (inputs | overrides).items()}
    return truth.errors(tokens, logprobs, **inputs)
