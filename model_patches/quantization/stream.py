"""Rewrites a checkpoint's tensors, as they are read, into those that the model holds."""

from collections.abc import Callable, Container, Iterable, Iterator

import torch
from torch import Tensor

from model_patches.quantization import layouts, names
from model_patches.quantization.formats import Scheme
from model_patches.quantization.layouts import VALUES, ZEROS, CheckpointError
from model_patches.quantization.plan import Plan, split_name

Tensors = Iterable[tuple[str, Tensor]]


def _matrices(module: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Stacked experts become modules of their own."""
    parent, _, leaf = module.rpartition(".")
    if parent.endswith(".experts") and tensor.dim() == 3:
        yield from ((f"{parent}.{index}.{leaf}", matrix) for index, matrix in enumerate(tensor))
    else:
        yield module, tensor


class CheckpointStream:
    """`held` says how the model holds one of vLLM's modules. The rest is widened to `dtype`.

    Tensors outside `layers`, which the model will drop, pass unread.
    """

    def __init__(
        self,
        plan: Plan,
        held: Callable[[str], Scheme | None],
        device: torch.device,
        dtype: torch.dtype,
        layers: Container[str] | None = None,
    ) -> None:
        self._layers = layers
        self._plan, self._held, self._device, self._dtype = plan, held, device, dtype
        # The widened matrices that have had only some of their tensors.
        # A trainer may send one matrix's tensors in several calls.
        self.waiting: dict[str, dict[str, Tensor]] = {}

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        layers = self._layers
        for name, tensor in tensors:
            module, leaf = split_name(name)
            key = names.key_of(module) if leaf in layouts.ROLES else None
            shape = key and names.shape_of(key, self._plan.text)
            if not key or not shape or (layers is not None and names.layer_of(key) not in layers):
                yield name, tensor
                continue
            held = self._held(names.owner_of(key))
            if not held and layouts.is_plain(leaf, tensor):
                yield name, tensor
                continue
            if not (stored := self._plan.format.scheme_of_kind(key)):
                raise CheckpointError(f"{name} is quantized, but the config quantizes no weights")
            for part, matrix in _matrices(module, tensor):
                found = layouts.to_common_layout(name, leaf, matrix, stored, shape, self._device)
                if found and held:
                    role, value = found
                    if role != VALUES and held.group != stored.group:
                        value = value.repeat_interleave(stored.group // held.group, dim=1)
                    if role == ZEROS:
                        value = layouts.pair_rows(value)
                    yield f"{part}.{role}", value
                elif found:
                    yield from self._widen(part, stored, *found)

    def require_nothing_waits(self) -> None:
        """For the end of a whole checkpoint."""
        for module, tensors in self.waiting.items():
            raise CheckpointError(f"{module} lacks tensors: it has only {', '.join(tensors)}")

    def _widen(
        self, module: str, scheme: Scheme, role: str, tensor: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        tensors = self.waiting.setdefault(module, {})
        tensors[role] = tensor.to(self._device, copy=True)  # Some loaders reuse their buffer.
        if len(tensors) == len(layouts.roles_of(scheme)):
            matrix = layouts.dequantize(self.waiting.pop(module), scheme)
            yield f"{module}.weight", matrix.to(self._dtype)
