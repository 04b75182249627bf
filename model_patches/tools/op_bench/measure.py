"""Times each case on each side."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

import corex_ops
from corex_ops import reference
from model_patches.tools.compare.process import QUIET_VLLM
from model_patches.tools.errors import first_line
from model_patches.tools.op_bench import vllm_kernels
from model_patches.tools.op_bench.cases import CASES, function_of
from model_patches.tools.op_bench.inputs import Inputs
from model_patches.tools.op_bench.timer import Call, Timer

# One timed pass makes up to this many calls, each on inputs of its own, and moves about this much.
_MOST_CALLS = {"cpu": 16, "cuda": 32}
_PASS_BYTES = {"cpu": 16 << 20, "cuda": 2 << 30}

Result = dict[str, Any]


def _untimed(reason: str | None = None) -> Result:
    return {"us": None, "share_of_floor": None, "reason": reason}


class Bench:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._timer = inputs, Timer(inputs.device)
        self.bytes_per_second = self._timer.bytes_per_second()

    def run(self, jobs: Sequence[tuple[str, int]], progress: Callable[[str], None]) -> list[Result]:
        results = []
        for number, (op, tokens) in enumerate(jobs, start=1):
            progress(f"  corex and torch: {op}, tokens: {tokens} ({number} of {len(jobs)})")
            results.append(self._ours_and_torch(op, tokens))

        # vLLM goes last, because a kernel that faults takes the process's CUDA context with it.
        kernels = (
            vllm_kernels.on_device(self._inputs.device) if self._inputs.weights == "plain" else {}
        )
        rivals = [result for result in results if result["op"] in kernels and result["bytes"]]
        for name, value in QUIET_VLLM.items() if rivals else ():
            os.environ.setdefault(name, value)
        for number, result in enumerate(rivals, start=1):
            op, tokens = result["op"], result["tokens"]
            progress(f"  vLLM: {op}, tokens: {tokens} ({number} of {len(rivals)})")
            with redirect_stdout(sys.stderr):  # vLLM logs there
                result["vllm"] = self._time(result, kernels[op])
        return results

    def _ours_and_torch(self, op: str, tokens: int) -> Result:
        result: Result = {"op": op, "tokens": tokens, "bytes": None, "floor_us": None}
        result |= {side: _untimed() for side in ("corex", "torch", "vllm")}
        ours, fallback = function_of(op, corex_ops), function_of(op, reference)
        try:
            case = CASES[op](self._inputs, tokens)
            moved = case.bytes_moved(ours(*case.arguments))
        except Exception as error:
            return result | {"corex": _untimed(first_line(error))}
        result |= {"bytes": moved, "floor_us": moved / self.bytes_per_second * 1e6}
        result["corex"] = self._time(result, lambda *given: partial(ours, *given, **case.options))
        return result | {"torch": self._time(result, lambda *given: partial(fallback, *given))}

    def _time(self, result: Result, prepare: Callable[..., Call]) -> Result:
        """A failure becomes the reason why there is no time."""
        kind = self._inputs.device.type
        torch.cuda.empty_cache()
        count = max(1, min(_MOST_CALLS[kind], _PASS_BYTES[kind] // result["bytes"]))
        try:
            make = partial(CASES[result["op"]], self._inputs, result["tokens"])
            calls = [prepare(*make().arguments) for _ in range(count)]
            us, is_eager = self._timer.microseconds(calls)
        except Exception as error:
            return _untimed(first_line(error))
        note = "* fits no CUDA graph, so the time includes its launches" if is_eager else None
        return {"us": us, "share_of_floor": result["floor_us"] / us, "reason": note}
