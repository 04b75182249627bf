"""Times jobs over token counts, on the blocks and on each of vLLM's kernels."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from model_patches import paths
from model_patches.tools.compare.process import QUIET_VLLM
from model_patches.tools.errors import CommandError, first_line, progress
from model_patches.tools.op_bench.inputs import Inputs
from model_patches.tools.op_bench.jobs import MOST_TOKENS, Job, Layer, our_layer
from model_patches.tools.op_bench.rivals import BACKENDS, OURS, SLOW_TO_START
from model_patches.tools.op_bench.timer import Timer

# A graph has this many calls, each with weights of its own unless they are far larger than L2.
_CALLS, _LONG_CALLS = 8, 2
_MOST_WEIGHT_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30}

Timing = dict[str, Any]  # `us`, with our `path`; or the `reason` why there is no time


def sweep(
    runs: Sequence[tuple[Job, str]],
    tokens: Sequence[int] | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[tuple[Job, str, int, Timing]]:
    """Each job on its kernel, a timing at a time. The kernels that are slow to start go last."""
    timer = Timer(device)
    for name, value in QUIET_VLLM.items():
        os.environ.setdefault(name, value)
    for number, (job, kernel) in enumerate(sorted(runs, key=lambda run: run[1] in SLOW_TO_START)):
        progress(f"  {' '.join(map(str, job[:4]))}: {kernel} ({number + 1} of {len(runs)})")
        counts = sorted(set(tokens)) if tokens else job.token_counts(device, dtype)
        inputs = Inputs(job.config, job.ranks, device, dtype, job.weights)
        for count, timing in _timings(timer, job, kernel, counts, inputs):
            yield job, kernel, count, timing
        if kernel != OURS:
            gc.collect()  # vLLM's layers refer to themselves.
        torch.cuda.empty_cache()


def _failure(error: Exception, kernel: str, device: torch.device) -> Timing:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        problem = f"{kernel} has left the GPU unusable ({first_line(error)})"
        raise CommandError(f"{problem}. Go on without it, by --kernels") from error
    return {"reason": first_line(error)}


def _maker(job: Job, kernel: str, inputs: Inputs, stack: ExitStack) -> Callable[..., Layer]:
    if kernel == OURS:
        return partial(our_layer, job, inputs)
    from model_patches.tools.op_bench import vllm_layers

    config = stack.enter_context(vllm_layers.on_backends(job, inputs, *BACKENDS[kernel]))
    return partial(vllm_layers.StockLayer, job, inputs, config=config)


@torch.no_grad()
def _timings(
    timer: Timer, job: Job, kernel: str, counts: list[int], inputs: Inputs
) -> Iterator[tuple[int, Timing]]:
    # Drawn first, so that every side gets the same tokens and sends them to the same experts.
    width = next(iter(job.matrices().values())).shape[-1]
    pool = inputs.random(_CALLS, max(MOST_TOKENS, counts[-1]), width)
    router = inputs.weight("mlp.gate.weight") if job.job == "moe" else None
    room = int(_MOST_WEIGHT_BYTES[inputs.device.type] / job.weight_bytes(inputs.dtype))

    def calls(layers: list[Layer], count: int) -> list[Callable[[], object]]:
        # vLLM's norm adds in place. A residual equal to x keeps its direction, and so its routes.
        return [
            partial(layers[i % len(layers)], x[:count].clone(), x[:count].clone())
            for i, x in enumerate(pool[: _LONG_CALLS if job.is_long(count, inputs.dtype) else None])
        ]

    with ExitStack() as stack:
        try:
            make = _maker(job, kernel, inputs, stack)
            layers = [make(router) for _ in range(max(1, min(_CALLS, room)))]
            if job.job == "moe" and kernel == "flashinfer":
                from vllm.utils.flashinfer import autotune

                with autotune(tune_mode=True):  # as stock does when it starts
                    calls(layers, counts[-1])[0]()
        except Exception as error:
            failure = _failure(error, kernel, inputs.device)
            yield from ((count, failure) for count in counts)
            return
        for count in counts:
            before = paths.taken.copy()
            try:
                us, is_eager = timer.microseconds(calls(layers, count))
                path = "; ".join(dict.fromkeys(name for _, name in paths.taken - before))
                timing = (
                    {"reason": "it fits no CUDA graph"} if is_eager else {"us": us, "path": path}
                )
            except Exception as error:
                timing = _failure(error, kernel, inputs.device)
            yield count, timing
