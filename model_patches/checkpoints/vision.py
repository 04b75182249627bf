"""The image-text form that published checkpoints have, with a small vision tower."""

from typing import Any

from model_patches.checkpoints.tokenizer import SPECIAL_IDS

_PATCH = 16
_FRAMES_PER_PATCH = 2
_MERGE = 2
_PIXELS_PER_TOKEN = (_PATCH * _MERGE) ** 2
_READ_AT_THE_TOP = ("dtype", "tie_word_embeddings", "experts_implementation", "quantization_config")
_PROCESSOR = {  # An image gives 4 to 256 tokens.
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 4 * _PIXELS_PER_TOKEN, "longest_edge": 256 * _PIXELS_PER_TOKEN},
    "patch_size": _PATCH,
    "temporal_patch_size": _FRAMES_PER_PATCH,
    "merge_size": _MERGE,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
PROCESSOR_FILES = {
    "preprocessor_config.json": _PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessor"},
    "video_preprocessor_config.json": _PROCESSOR
    | {"video_processor_type": "Qwen3VLVideoProcessor"},
}


def with_vision_tower(text: dict[str, Any]) -> dict[str, Any]:
    """Nest a flat text config in the config of a `*ForConditionalGeneration` model."""
    text = dict(text)
    (architecture,) = text.pop("architectures")
    return {
        "architectures": [architecture.replace("ForCausalLM", "ForConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        **{key: text[key] for key in _READ_AT_THE_TOP if key in text},
        "image_token_id": SPECIAL_IDS["<|image_pad|>"],
        "video_token_id": SPECIAL_IDS["<|video_pad|>"],
        "vision_start_token_id": SPECIAL_IDS["<|vision_start|>"],
        "vision_end_token_id": SPECIAL_IDS["<|vision_end|>"],
        "text_config": text,
        "vision_config": {
            "depth": 2,
            "hidden_size": 144,  # Heads of 72, as in the published models.
            "hidden_act": "gelu_pytorch_tanh",
            "intermediate_size": 256,
            "num_heads": 2,
            "in_channels": 3,
            "patch_size": _PATCH,
            "temporal_patch_size": _FRAMES_PER_PATCH,
            "spatial_merge_size": _MERGE,
            "num_position_embeddings": 64,
            "out_hidden_size": text["hidden_size"],
            "deepstack_visual_indexes": [],
        },
    }
