"""The ops in Paddle's torch-compat mode, against float64 references that torch works out here."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import corex_ops
from corex_ops import reference
from tests.manual import examples
from tests.ops import quantized
from tests.ops.cases import every_op
from tests.ops.test_every_op import OPS, changed_in_place, run
from tests.portability.environments import FOLDER, Environment
from tests.tensors import Maker, assert_all_same, assert_close, exact, laid_out

pytestmark = pytest.mark.compat

LAYOUTS = ["dense", "padded", "offset", "spaced", "transposed"]


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def describe(value, buffers):
    if isinstance(value, list | tuple):
        return type(value)(describe(item, buffers) for item in value)
    if isinstance(value, corex_ops.QuantizedWeight):
        return {"parts": describe([value.values, value.scales, value.zeros], buffers)}
    if not isinstance(value, torch.Tensor):
        return value
    buffer = bytes_of(value)
    index, _ = buffers.setdefault(buffer.data_ptr(), (len(buffers), buffer))
    return {
        "buffer": index,
        "dtype": str(value.dtype).removeprefix("torch."),
        "shape": list(value.shape),
        "strides": list(value.stride()),
        "offset_bytes": value.storage_offset() * value.element_size(),
    }


def as_torch(value):
    if not isinstance(value, dict):
        return value and [as_torch(item) for item in value]
    return torch.from_numpy(np.array(value["array"])).view(getattr(torch, value["dtype"]))


class InPaddle:
    """Like `corex_ops`, by keyword. Changes in place come back too."""

    def __init__(self, requests, answers):
        self.requests, self.answers = requests, answers

    def __getattr__(self, name):
        def call(**arguments):
            buffers = {}
            described = {key: describe(value, buffers) for key, value in arguments.items()}
            pickle.dump((name, described, [b.numpy() for _, b in buffers.values()]), self.requests)
            self.requests.flush()
            result, arrays = pickle.load(self.answers)
            for (_, buffer), array in zip(buffers.values(), arrays, strict=True):
                buffer.copy_(torch.from_numpy(array))
            if isinstance(result, Exception):
                raise result
            return as_torch(result)

        return call


@pytest.fixture(scope="module")
def environment():
    environment = Environment(FOLDER / "paddle", "paddlepaddle==3.3.*", "setuptools>=77", "ninja")
    environment.build_ours("paddle")
    assert "torch" not in environment.pip("freeze")
    return environment


@pytest.fixture(scope="module")
def paddle(environment):
    reading, writing = os.pipe()
    command = environment.python, "-I", Path(__file__).with_name("paddle_side.py"), str(writing)
    variables = os.environ | {"OMP_NUM_THREADS": "2", "COREX_LIBRARY": ""}
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], env=variables) as side,
        open(reading, "rb") as answers,
    ):
        os.close(writing)
        yield InPaddle(side.stdin, answers)
        pickle.dump(None, side.stdin)


def test_the_manuals_example_runs(environment):
    (code,) = examples("paddle.md")
    command = environment.python, "-I", "-c", code + "assert list(ids.shape) == [2, 4]"
    subprocess.run(command, check=True, env=os.environ | {"COREX_LIBRARY": ""})


@pytest.mark.parametrize("name", OPS)
def test_matches_its_reference(paddle, name):
    arguments = every_op(Maker("cpu", torch.float32), 3)[name]
    expected = run(name, {key: exact(value) for key, value in arguments.items()}, reference)
    for actual, wide in zip(run(name, arguments, paddle), expected, strict=True):
        assert_close(actual, wide, torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [0, 3])
def test_strided_views_give_the_bits_that_they_give_under_torch(paddle, dtype, layout, tokens):
    """States are views too, and so must change where they lie and nowhere else."""
    ours, theirs = (every_op(Maker("cpu", dtype, layout), tokens) for _ in range(2))
    for name in OPS:
        results = [
            run(name, cases[name], ops, copy=lambda state: state)
            for cases, ops in ((ours, paddle), (theirs, corex_ops))
        ]
        assert_all_same(*results)
        states = [tree_leaves(changed_in_place(name, cases[name])) for cases in (ours, theirs)]
        for one, other in zip(*states, strict=True):
            assert torch.equal(bytes_of(one), bytes_of(other)), name


@pytest.mark.parametrize("form", [quantized.FP8, *quantized.INT4_FORMATS[:2]], ids=str)
@pytest.mark.parametrize("width", [32, 128, 256, 512])
def test_narrow_quantized_experts(paddle, dtype, form, width):
    make = Maker("cpu", dtype)
    given, wide = quantized.moe_weights(make, form, 256, width, 8, width)
    x, names = make(5, 256), ("router", "w13", "w2", "shared")
    out = paddle.fused_moe(x=x, **dict(zip(names, given, strict=True)), top_k=2, renormalize=True)
    assert_close(out, reference.fused_moe(exact(x), *wide, 2, True), scale=2)


def test_fp8_weights_as_a_strided_view(paddle):
    make = Maker("cpu", torch.bfloat16)
    (weight, wide), x = quantized.weight(make, quantized.FP8, 200, 256), make(3, 256)
    values = laid_out(weight.values.view(torch.uint8), "transposed").view(weight.values.dtype)
    out = paddle.linear(x=x, weights=[corex_ops.QuantizedWeight(values, weight.scales)])
    assert_close(out, exact(x) @ wide.T)


def test_copies_keep_every_bf16_bit_pattern(paddle):
    source = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(2, 128, -1)
    out = paddle.gather_rows(source=source, ids=torch.tensor([1, 0]))
    assert_all_same([out], [source.flip(0)])


def test_four_bit_weights_are_packed_there(paddle):
    make = Maker("cpu", torch.float16)
    parts = {"codes": make.ids(16, 3, 9, 128).byte(), "scales": make(3, 9, 2)}
    parts["zeros"] = make.ids(16, 3, 9, 2).byte()
    expected = corex_ops.formats.parts_of(corex_ops.pack_int4(**parts))
    assert all(map(torch.equal, paddle.pack_int4(**parts), expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 9)}, r"^corex::fused_moe: router has shape \(16, 256\); expected"),
        ({"x": torch.ones(3, 256, dtype=torch.float64)}, "x has dtype float64; expected"),
        ({"x": None}, "corex::fused_moe: argument 0 cannot be None"),
    ],
)
def test_wrong_arguments_raise_as_under_torch(paddle, change, message):
    with pytest.raises(ValueError, match=message):
        paddle.fused_moe(**every_op(Maker("cpu", torch.float32), 3)["fused_moe"] | change)


def test_an_fp8_state_is_refused_by_name(paddle):
    arguments = every_op(Maker("cpu", torch.float32), 3)["gdn_decode"]
    arguments["state"] = arguments["state"].to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="state has dtype float8_e4m3fn; expected bfloat16"):
        paddle.gdn_decode(**arguments)
