"""Keeps the weights of linear, convolution and LM head layers as they were loaded."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers import utils, vocab_parallel_embedding


def _keep_weight(layer: torch.nn.Module, remove_weight: bool) -> None:
    layer.cpu_linear = F.linear  # type: ignore[assignment]


def use_plain_linear() -> None:
    # On CPUs with AMX or AVX-512 BF16, vLLM repacks weights after loading, with kernels that this
    # wheel lacks. It has no switch for that, and the second module imports the function by name.
    utils.dispatch_cpu_unquantized_gemm = _keep_weight
    vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _keep_weight
