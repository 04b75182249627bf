"""Has vLLM's fused all-reduce and norm take its FlashInfer branch on a CPU, with torch for that."""

from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as fusion

MOST_TOKENS = 64


def _fused(allreduce_in, residual, rms_gamma, rms_eps, weight_bias, norm_out, **_):
    total = allreduce_in.copy_(tensor_model_parallel_all_reduce(allreduce_in) + residual)
    scale = (total.square().mean(1, keepdim=True) + rms_eps).rsqrt()
    norm_out.copy_(total * scale * (rms_gamma + weight_bias))


fusion.flashinfer_trtllm_fused_allreduce_norm = _fused
fusion._can_use_flashinfer = lambda part, _: (len(part) <= MOST_TOKENS, MOST_TOKENS)


class FusingWorker:
    """Naming this as the workers' extension has them import the module."""
