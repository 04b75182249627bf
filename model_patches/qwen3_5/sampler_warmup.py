"""Compiles the slowest kernel of vLLM's sampler beside the rest of start-up.

Our layers compile nothing, so on empty caches its variants, at five seconds each, would be almost
half of what is left. vLLM then finds them in Triton's cache.
"""

from threading import Thread

import torch
from vllm.config import VllmConfig
from vllm.model_executor.warmup.jit_warmup_triton_helper import TritonWarmupTensor
from vllm.triton_utils import HAS_TRITON

from model_patches.paths import logger


def start_compiling_sampler(config: VllmConfig) -> None:
    if not HAS_TRITON or config.model_config.runner_type != "generate":
        return
    from vllm.v1.sample.ops import topk_topp_triton as sampler

    vocabulary, device = config.model_config.get_vocab_size(), torch.cuda.current_device()
    floats, ints = TritonWarmupTensor(torch.float32), TritonWarmupTensor(torch.int32)

    def compile_for(batch: int) -> None:
        try:
            torch.cuda.set_device(device)
            # Not vLLM's wrapper, which would skip the engine's own launches while it warms up.
            sampler._topk_topp_kernel.warmup(
                grid=(1,),
                LOGITS=floats,
                LOGITS_STRIDE_0=vocabulary,
                BUFFER=floats,
                PERCENTILE_TO_STD_TABLE=floats,
                NORMAL_CDF_TO_SIGMA_TABLE=floats,
                K=ints,
                P=floats,
                BATCH_SIZE=batch,
                VOCAB_SIZE=vocabulary,
                MASK_VALUE=float("-inf"),
                TOPK_ENABLED=True,
                TOPP_ENABLED=True,
                SPLIT_COVERS_PONLY=batch <= sampler._SPLIT_MAX_BATCH,
            )
            logger.info("corex-ops: compiled vLLM's sampler for batches of %d", batch)
        except Exception as error:
            logger.warning("corex-ops: vLLM compiles its sampler later, by itself: %r", error)

    # It has variants for one request, for a few and for many.
    most = config.scheduler_config.max_num_seqs
    for batch in {1, min(most, sampler._SPLIT_MAX_BATCH), most}:
        Thread(target=compile_for, args=(batch,), name="corex-sampler-warmup").start()
