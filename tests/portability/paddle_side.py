"""Runs under Paddle: makes test_paddle.py's calls, on tensors with the same strides."""

import os
import pickle
import sys

import paddle

paddle.enable_compat()

import corex_ops  # noqa: E402


def rebuild(value, buffers):
    if isinstance(value, list | tuple):
        return type(value)(rebuild(item, buffers) for item in value)
    if not isinstance(value, dict):
        return value
    if "parts" in value:
        return corex_ops.QuantizedWeight(*rebuild(value["parts"], buffers))
    dtype = getattr(paddle, value["dtype"])
    if 0 in value["shape"]:
        return paddle.empty(value["shape"], dtype)
    flat = buffers[value["buffer"]].view(dtype)
    return flat.as_strided(value["shape"], value["strides"], value["offset_bytes"])


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None:
        return None
    if isinstance(value, corex_ops.QuantizedWeight):
        return plain([value.values, value.scales, value.zeros])
    return {"dtype": str(value.dtype).removeprefix("paddle."), "array": value.numpy()}


def serve(requests, answers):
    while request := pickle.load(requests):
        name, arguments, arrays = request
        buffers = [paddle.to_tensor(array) for array in arrays]
        function = corex_ops
        for part in name.split("."):
            function = getattr(function, part)
        try:
            result = plain(function(**{k: rebuild(v, buffers) for k, v in arguments.items()}))
        except Exception as error:
            result = error
        pickle.dump((result, [buffer.numpy() for buffer in buffers]), answers)
        answers.flush()


serve(sys.stdin.buffer, os.fdopen(int(sys.argv[1]), "wb"))
