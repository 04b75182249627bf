"""Finds, reads and checks a model's configuration."""

import codecs
import json
import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from model_patches import checkpoints
from model_patches.checkpoints.sizes import MOE_ENTRIES
from model_patches.dispatch.config import RESTORE, ConfigError, require_sound
from model_patches.dispatch.model import another_architecture, is_served
from model_patches.quantization.dialects import completed, method_of
from model_patches.quantization.names import layer_types
from model_patches.tools.doctor.findings import Findings
from model_patches.tools.errors import first_line

_NO_SIZES = "full_attention_interval", "max_position_embeddings", "mtp_num_hidden_layers"


def _sizes_of(config: dict[str, Any]) -> dict[str, int]:
    return {name: n for name, n in config.items() if type(n) is int and name not in _NO_SIZES}


# What transformers gives an entry that is left out.
SIZE_ENTRIES = _sizes_of(checkpoints.SIZES["35B-A3B"])
_DENSE_ENTRIES = _sizes_of(checkpoints.SIZES["27B"]) | {"intermediate_size": 12288}
_DENSE_ENTRIES |= {"hidden_size": 4096, "num_hidden_layers": 32}
_DENSE_ENTRIES |= {"num_attention_heads": 16, "linear_num_value_heads": 32}
_DTYPES = ("bfloat16", "float16", "float32")
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_LAYER_TYPES = ("linear_attention", "full_attention")
_ROPE_TYPES = (
    "default",
    "mrope",
    "yarn",
    "linear",
    "dynamic",
    "longrope",
    "llama3",
    "proportional",
)
_ROPE_NUMBERS = "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"
_LARGEST_HEADER = 100_000_000  # that safetensors allows
_WAYS = (
    "Give a checkpoint's folder, its config.json, a hub name, or one of "
    f"{', '.join(checkpoints.SIZES)}"
)


class Config(NamedTuple):
    source: str
    whole: dict[str, Any]
    text: dict[str, Any]  # the language model's part, which may be the whole

    def entry(self, *names: str) -> Any:
        """An entry that people keep at either level, under any of these names."""
        found = (part.get(name) for part in (self.whole, self.text) for name in names)
        return next(filter(None, found), None)

    @property
    def architectures(self) -> list[str]:
        listed = self.entry("architectures") or []
        return [str(name) for name in (listed if isinstance(listed, list) else [listed])]

    @property
    def is_dense(self) -> bool:
        if names := self.architectures:
            return not any("Moe" in name for name in names)
        return self.entry("model_type") in ("qwen3_5", "qwen3_5_text")

    @property
    def quantization_config(self) -> Any:
        return completed(self.entry("quantization_config", "compression_config"), self._beside)

    def _beside(self, name: str) -> Any:
        """A JSON file in the configuration's folder, or None."""
        with suppress(OSError, ValueError):
            if Path(self.source).is_file():
                return json.loads(Path(self.source).with_name(name).read_bytes())
        return None

    @property
    def quantization(self) -> str | None:
        return self.quantization_config and method_of(self.quantization_config)

    def tensor_names(self) -> list[str]:
        """Of the weights beside the configuration, where they are there and can be read."""
        names: list[str] = []
        file = Path(self.source)
        for shard in sorted(file.parent.glob("*.safetensors")) if file.is_file() else ():
            with suppress(OSError, ValueError), shard.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                names += json.loads(stream.read(min(size, _LARGEST_HEADER)))
        return names


def _locate(model: str) -> Path | dict[str, Any]:
    path = Path(model).expanduser()
    if model and os.path.exists(path):
        return path / "config.json" if path.is_dir() else path
    size = None
    with suppress(ValueError):
        size = checkpoints.text_config(model)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not path.parent.exists():
        try:
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            if isinstance(cached := try_to_load_from_cache(model, "config.json"), str):
                return Path(cached)
            return size or Path(hf_hub_download(model, "config.json", etag_timeout=5))
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            if size is None:
                problem = f"{model} is no folder here, and the hub did not give its config"
                raise ConfigError(f"{problem}: {first_line(error)}", _WAYS) from error
    if size is None:
        raise ConfigError(f"there is no folder, file or size called {model!r}", _WAYS)
    return size


def read(model: str, findings: Findings) -> Config:
    file = _locate(model)
    if isinstance(file, dict):
        return Config("the built-in sizes", file, file)
    try:
        data = file.read_bytes()
        whole = json.loads(data)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}", _WAYS) from error
    except ValueError as error:
        raise ConfigError(f"{file} is not JSON: {error}", RESTORE) from error
    text = whole.get("text_config") or whole if isinstance(whole, dict) else None
    if not isinstance(text, dict):
        raise ConfigError(f"{file} does not hold a model's configuration", _WAYS)
    if data.startswith(_MARKS):
        findings.warning(
            f"{file} starts with a byte order mark, which transformers does not read",
            "Before serving this file, save it as UTF-8 without the mark",
        )
    return Config(str(file), whole, text)


def read_by_transformers(source: str) -> Any:
    """As the engine reads it, with each entry's type checked. The import takes seconds."""
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # It raises whatever a wrong entry leads to.
        cause = " ".join(str(error).split())
        if isinstance(error, AttributeError) and getattr(error.obj, "__name__", "") == "torch":
            cause = f"dtype is {error.name!r}; expected {' or '.join(_DTYPES)}"
        raise ConfigError(f"cannot read the config of {source}: {cause}", RESTORE) from error


def require_readable(config: Config) -> None:
    """For a file that an engine could be given."""
    file = Path(config.source)
    is_whole = config.whole.get("model_type") and file.is_file() and find_spec("transformers")
    if is_whole and not file.read_bytes().startswith(_MARKS):  # A mark has its own warning.
        read_by_transformers(config.source)


def why_not_served(config: Config) -> str | None:
    """Why the plugin leaves this kind of model alone, or None if it is Qwen3.5."""
    names = config.architectures
    kind = str(config.entry("model_type") or "")
    if not names and not kind:
        if {"num_experts", "linear_num_key_heads"} <= config.text.keys():
            return None
        raise ConfigError(f"{config.source} has no architectures and no model_type", _WAYS)
    if any(map(is_served, names)) or (not names and kind.startswith("qwen3_5")):
        return None
    return another_architecture(", ".join(names) or kind)


def _require_count(config: Config, name: str, value: Any, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ConfigError(
            f"{name} is {value!r} in {config.source}; expected a whole number of {least} or more",
            RESTORE,
        )


def _checked_rope(text: dict[str, Any]) -> dict[str, Any]:
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ConfigError(f"rope_parameters is {rope!r}; expected an object", RESTORE)
    rope = {"rope_type": rope.get("type", "default")} | rope
    if rope["rope_type"] not in _ROPE_TYPES:
        problem = f"rope_type is {rope['rope_type']!r}; expected one of {', '.join(_ROPE_TYPES)}"
        raise ConfigError(problem, RESTORE)
    for name in _ROPE_NUMBERS:
        value = rope.get(name, text.get(name))
        if value is not None and (type(value) not in (int, float) or not value > 0):
            raise ConfigError(f"{name} is {value!r}; expected a number above 0", RESTORE)
    return rope


def text_entries(config: Config, findings: Findings) -> dict[str, Any]:
    """The language model's entries, checked, and completed as transformers would."""
    sizes, given = SIZE_ENTRIES, config.text
    if config.is_dense:
        sizes, given = _DENSE_ENTRIES, {k: v for k, v in given.items() if k not in MOE_ENTRIES}
    if missing := [name for name in sizes if name not in given]:
        findings.warning(
            f"{config.source} leaves out {', '.join(missing)}; transformers' defaults are assumed",
            "Add them, if the model has others",
        )
    text = {"full_attention_interval": 4} | sizes | given
    for name in sizes:
        _require_count(config, name, text[name], int(name != "shared_expert_intermediate_size"))

    text["rope_parameters"] = _checked_rope(text)

    count, types = text["num_hidden_layers"], text.get("layer_types")
    if types is None:
        _require_count(config, "full_attention_interval", text["full_attention_interval"])
        types = layer_types(text)
    if not isinstance(types, list) or sum(map(types.count, _LAYER_TYPES)) != count:
        problem = f"layer_types must list {count} layers, each {' or '.join(_LAYER_TYPES)}"
        raise ConfigError(problem, RESTORE)
    for part in config.whole, config.text:
        if (dtype := part.get("dtype") or part.get("torch_dtype")) not in (None, *_DTYPES):
            problem = f"dtype is {dtype!r} in {config.source}; expected {' or '.join(_DTYPES)}"
            raise ConfigError(problem, RESTORE)
    require_sound(config.whole, text)
    return text | {"layer_types": types}
