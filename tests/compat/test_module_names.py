"""The modules import by each of their names, and their errors use the caller's words."""

import copy
import os
import pickle
import re
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import corex_ops
from corex_ops import _library
from corex_ops._old_torch import HAS_FAKES
from corex_ops.compat import MODULES
from model_patches.tools.doctor import self_tests


@pytest.mark.parametrize("name", MODULES)
def test_each_spelling_gives_one_module(name):
    module = import_module(f"corex_ops.compat.{name}")
    assert getattr(corex_ops, name) is import_module(f"corex_ops.{name}") is module
    functions = [getattr(module, item) for item in module.__all__]
    assert functions and all(map(callable, functions))
    assert pickle.loads(pickle.dumps(functions)) == functions


@pytest.mark.skipif(not HAS_FAKES, reason="needs torch.compile")
def test_torch_compile_traces_every_function_in_one_process():
    torch.compiler.reset()
    cases = self_tests._cases()
    for name in MODULES:
        module = getattr(corex_ops, name)
        for item in set(module.__all__) - {"check_error", "cpu_gather", "cpu_scatter"}:
            arguments = copy.deepcopy(cases.get(f"{name}.{item}") or cases[item])
            torch.compile(getattr(module, item), fullgraph=True, backend="eager")(*arguments)


def test_without_the_library_they_import_and_a_call_says_why(tmp_path):
    code = f"from corex_ops import {', '.join(MODULES)}\nimport torch\n"
    code += "ix_unified_bridge.silu_and_mul(torch.ones(1, 2))"
    environment = os.environ | {"COREX_LIBRARY": str(tmp_path / "none.so")}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert re.search(rb"RuntimeError: .*cannot run: .*none\.so does not exist", run.stderr)


def test_a_library_that_lacks_an_op_does_not_stop_the_import(monkeypatch):
    monkeypatch.setattr(_library, "LOAD_ERROR", None)
    with pytest.warns(RuntimeWarning, match="lacks the op from_the_future. Rebuild"):
        _library.fake("from_the_future")(lambda x: x)
    assert "another version" in corex_ops.why_not("linear", torch.device("cpu"), torch.float32)


# A tuple stands for a tensor of that shape, and a list for int64 values.
WRONG = [
    ("corex_moe_topk_softmax.moe_topk_softmax", [(2, 4), 5, True], "topk is 5; expected 1 to 4"),
    ("corex_moe_topk_softmax.moe_topk_softmax", [(4,), 1, True], "gating_output has shape (4)"),
    (
        "corex_moe_direct_routed.w13",
        [(2, 8), (3, 4, 8), [0]],
        "input has shape (2, 8); expected (1,",
    ),
    ("corex_moe_direct_routed.w13", [(1, 8), (3, 4, 8), (1,)], "expert_ids has dtype float32"),
    ("corex_moe_direct_routed.w2_reduce", [(1, 2), (3, 8, 2), [0], (2,)], "weights has shape (2)"),
    ("corex_moe_weight_gather.gather", [(3, 5, 8), (3, 8, 2), [0]], "w13 has shape (3, 5, 8)"),
    ("corex_moe_exact_reduce.tree_float", [(3, 8), None], "weights is None; expected a tensor"),
    ("corex_moe_index_combine.moe_compute_index", [[0], 0], "num_experts is 0"),
    ("corex_moe_index_combine.moe_combine_result", [(6, 8), (5,), 3, 2], "reduce_weight has 5"),
    ("corex_gdn_causal_conv.causal_conv_update", [(2, 8, 3), (2, 8, 2), (8, 4)], "hidden has"),
    ("corex_gdn_beta_decay.beta_decay", [(2, 4), (2, 3), (4,), (4,)], "decay_input has shape"),
    ("corex_gdn_qk_map.qk_map", [(1, 2, 8), (1, 2, 8), 3], "value_heads is 3"),
    (
        "corex_gdn_packed_decode.packed_decode",
        [(1, 2, 4, 6), (1, 21), (1, 2), (1, 2), (2,), (2,)],
        "mixed_qkv has 21 channels",
    ),
    (
        "corex_gdn_chunk_recurrent.torch_recurrent_gated_delta_rule",
        [(1, 3, 2, 4), (1, 3, 2, 4), (1, 3, 2, 6), (1, 3, 2), (1, 3, 2), (1, 2, 6, 4)],
        "initial_state has shape (1, 2, 6, 4); expected (B=1, Hv=2, Dk=4, Dv=6)",
    ),
    ("corex_gdn_gated_norm.apply_inverse", [(2, 8), (2, 8), (8,), (3,)], "inverse has 3 values"),
    ("corex_attn_head_rms_norm.prepare", [(2, 3, 8)], "input has shape (2, 3, 8)"),
    ("ix_unified_bridge.silu_and_mul", [(2, 7)], "input has rows of 7"),
    ("ix_unified_bridge.rms_norm", [(8, 2), (2, 8), (8,), 0.1], "output has shape (8, 2)"),
    ("ix_unified_bridge.moe_group_gemm", [(2, 8), (3, 4, 8), [2]], "tokens_per_experts has shape"),
    (
        "ix_unified_bridge.fused_moe_forward",
        [(1, 8), (1, 3), (3, 4, 8), (3, 8, 2), 2, 4, True],
        "num_experts is 4; expected 3",
    ),
]


@pytest.mark.parametrize(("path", "arguments", "message"), WRONG, ids=[row[0] for row in WRONG])
def test_the_error_names_the_callers_argument(device, path, arguments, message):
    module, function = path.split(".")
    makers = {tuple: torch.ones, list: torch.tensor}
    values = [makers[type(x)](x, device=device) if type(x) in makers else x for x in arguments]
    with pytest.raises(ValueError, match="^" + re.escape(f"{function}: {message}")):
        getattr(getattr(corex_ops, module), function)(*values)
