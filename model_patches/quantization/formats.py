"""How a checkpoint stores a matrix, and what every reader of a `quantization_config` gives."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

from corex_ops.formats import fp8, int4
from model_patches.quantization import names

BLOCK, GROUPS = fp8.BLOCK, int4.GROUPS
_FORMAT_OF_LAYOUT = {
    **dict.fromkeys(("fp8", "fp8_tensor", "fp8_rows", "fp8_at_load"), "fp8"),
    **dict.fromkeys(("gptq", "gptq_v2", "awq", "pack-quantized"), "int4"),
    "nvfp4": "nvfp4",
}


class Scheme(NamedTuple):
    """How a checkpoint stores one matrix."""

    layout: str  # "fp8" is in blocks
    group: int = BLOCK  # the columns that share a scale; in block FP8, the rows
    symmetric: bool = True
    has_fp4_inputs: bool = False
    lacked: str = ""  # if our kernels lack it, a sentence that says so

    @property
    def format(self) -> str:
        return _FORMAT_OF_LAYOUT[self.layout]

    @property
    def scales_rows(self) -> bool:
        """Whether it is held as FP8 with a scale for each row."""
        return self.layout.startswith("fp8_")


class Format(ABC):
    """`default` is for a module that is stored quantized although the lists leave it out."""

    default: Scheme | None
    is_in_files = True  # so that a checkpoint's tensors tell which modules are quantized

    @abstractmethod
    def scheme_of(self, key: str) -> Scheme | None:
        """What the config's lists say of a checkpoint's module. None is unquantized."""

    def scheme_of_kind(self, key: str) -> Scheme | None:
        """Of a quantized module. One expert stands for all: searching for each takes seconds."""
        kind = f"{names.owner_of(key)}.{key.rpartition('.')[2]}"
        if kind not in self._kinds:
            self._kinds[kind] = self.scheme_of(key) or self.default
        return self._kinds[kind]

    @cached_property
    def _kinds(self) -> dict[str, Scheme | None]:
        return {}


class Unread(Format):
    """A config that only vLLM can read, so that it decides on each module."""

    is_in_files = False

    def __init__(self, reason: str) -> None:
        self.default = Scheme("", lacked=reason)

    def scheme_of(self, key: str) -> Scheme | None:
        return None if names.is_held_plain(key) else self.default
