"""Random tensors at one rank's shapes. Each is new memory, which no other call has cached."""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from corex_ops.formats import QuantizedWeight, Weight, fp8, int4, nvfp4, pack_nvfp4
from model_patches.shapes import weight_shapes

_NOISE = 1_000_003  # a prime, so that the rows of a matrix filled with it differ
_GPU_EXPERT_BYTES, _MOST_LAYERS = 4 << 30, 16


class Inputs:
    def __init__(
        self,
        config: dict[str, Any],
        ranks: int,
        device: torch.device,
        dtype: torch.dtype,
        weights: str = "plain",
    ) -> None:
        self.weights = weights
        self.config, self.device, self.dtype = config, device, dtype
        self.shapes = weight_shapes(config, ranks)
        self.hidden, self.top_k = config["hidden_size"], config.get("num_experts_per_tok", 0)
        self.experts, _, self.width = self.shapes.get(
            "mlp.experts.routed_experts.w2_weight", (0, 0, 0)
        )
        self.value_heads = self.shapes["linear_attn.A_log"][0]
        self.key_heads = config["linear_num_key_heads"] // ranks
        self.key_size = config["linear_key_head_dim"]
        self.value_size = config["linear_value_head_dim"]
        self.channels = self.shapes["linear_attn.conv1d.weight"][0]
        self.heads, self.head_size = config["num_attention_heads"] // ranks, config["head_dim"]
        self.kv_heads = max(1, config["num_key_value_heads"] // ranks)
        self._generator = torch.Generator().manual_seed(0)
        self._noise = torch.randn(_NOISE, generator=self._generator).to(device)
        self._layers: Iterator[tuple[Weight, Weight]] | None = None
        self._unused_experts: list[int] = []

    def random(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Repeats a stretch of noise, since drawing gigabytes takes a CPU too long."""
        count = math.prod(shape)
        out = torch.empty(count, dtype=dtype or self.dtype, device=self.device)
        first = int(torch.randint(_NOISE, (), generator=self._generator))
        noise = self._noise.roll(first) if first + count > _NOISE else self._noise[first:]
        noise = (noise[:count] * scale).to(out.dtype)
        whole = count - count % _NOISE
        if whole:
            out[:whole].view(-1, _NOISE).copy_(noise)
        out[whole:] = noise[: count - whole]
        return out.view(shape)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.random(*shape, scale=scale, dtype=torch.float32)

    def weight(self, name: str) -> Tensor:
        shape = self.shapes[name]
        return self.random(*shape, scale=shape[-1] ** -0.5)

    def projection(self, name: str) -> Weight:
        """A weight of the kind that checkpoints quantize."""
        *outer, rows, columns = shape = self.shapes[name]
        if self.weights in ("fp8", "fp8_rows"):
            blocks = math.ceil(rows / fp8.BLOCK), math.ceil(columns / fp8.BLOCK)
            blocks = blocks if self.weights == "fp8" else (rows, 1)
            values = self.random(*shape, scale=64, dtype=torch.float8_e4m3fn)
            return QuantizedWeight(values, self._scales(*outer, *blocks) / (64 * columns**0.5))
        if self.weights == "int4":
            group = max((size for size in int4.GROUPS if columns % size == 0), default=None)
            if group is None:
                raise ValueError(f"the {columns} columns of {name} make no whole 4-bit groups")
            codes = torch.randint(
                256, (*outer, rows, columns // 2), dtype=torch.uint8, device=self.device
            )
            scales = self._scales(*outer, columns // group, rows) / (4 * columns**0.5)
            return QuantizedWeight(codes, scales.to(self.dtype))
        if self.weights == "nvfp4":
            return self._nvfp4(*shape)
        return self.weight(name)

    def _nvfp4(self, *shape: int) -> QuantizedWeight:
        """Any bytes are codes, so only a few rows' scales are packed."""
        *outer, rows, columns = shape
        codes = torch.randint(
            256, (*outer, rows, columns // 2), dtype=torch.uint8, device=self.device
        )
        blocks = self._scales(4, columns // nvfp4.BLOCK).to(fp8.DTYPE)
        four = pack_nvfp4(codes.flatten(0, -2)[:4], blocks, self._scales(4) / (3 * columns**0.5))
        return QuantizedWeight(codes, four.scales.repeat(*outer, -(-rows // 4), 1), format="nvfp4")

    def _scales(self, *shape: int) -> Tensor:
        return self.floats(*shape, scale=0.1).exp()

    def ints(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def expert_weights(self) -> tuple[Weight, Weight]:
        """The next layer's w13 and w2. They are too large to make anew, so the routes vary too."""
        if self._layers is None:
            size = 3 * self.experts * self.width * self.hidden * self.dtype.itemsize
            most = _MOST_LAYERS if self.device.type == "cuda" else 1
            layers = range(max(1, min(_GPU_EXPERT_BYTES // size, most)))
            name = "mlp.experts.routed_experts.{}_weight".format
            self._layers = cycle(
                [(self.projection(name("w13")), self.projection(name("w2"))) for _ in layers]
            )
        return next(self._layers)

    def shared_expert(self) -> list[Weight]:
        parts = [self.projection(f"mlp.shared_expert.{n}_proj.weight") for n in ("gate_up", "down")]
        return [self.weight("mlp.shared_expert_gate.weight"), *parts]

    def routes(self, tokens: int) -> Tensor:
        """Ids (T, K). A lone token gets the experts that have waited longest."""
        if tokens > 1:
            scores = torch.rand(tokens, self.experts, generator=self._generator)
            return scores.topk(self.top_k).indices.to(self.device, torch.int32)
        order = (
            self._unused_experts or torch.randperm(self.experts, generator=self._generator).tolist()
        )
        self._unused_experts = order[self.top_k :] + order[: self.top_k]
        return self.ints([order[: self.top_k]])
