"""Every name of vLLM's that the plugin replaces, and the functions whose work it repeats.

Nothing else assigns to vLLM's modules or classes. `make test-vllm` shows which of these another
release has changed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pkgutil import resolve_name
from typing import Any, NamedTuple


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Patch(NamedTuple):
    """`on` is one instance of `owner`, or the same module of another platform."""

    owner: str
    name: str
    why: str
    until: str

    def _place(self, on: object) -> Any:
        return resolve_name(self.owner) if on is None else on

    def current(self) -> Any:
        return getattr(self._place(None), self.name)

    def install(self, value: object, on: object = None) -> None:
        setattr(self._place(on), self.name, value)

    def applied(self, value: object, on: object = None) -> AbstractContextManager[None]:
        return replaced(self._place(on), self.name, value)


_MODEL = "vllm.models.qwen3_5.nvidia.model"
_LAYERS = "vllm.model_executor.layers"
_GDN_MODULE = f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn"
_GDN = f"{_GDN_MODULE}:QwenGatedDeltaNetAttention"
_RUNNER = "vllm.v1.worker.gpu.model_runner"
_TAKES_CLASSES = "the model's constructor takes its parts' classes"
_CPU_WHEEL = "the CUDA wheel has CPU kernels"

# In every process.
FINISH_CONFIG = Patch(
    "vllm.config:VllmConfig",
    "__post_init__",
    why="checks the model's config and names our worker; a plugin has no hook for either",
    until="a general plugin can check and amend an engine's config",
)
OVERRIDES = Patch(
    "vllm.config:ModelConfig",
    "_apply_dict_overrides",
    why="rope_parameters given at the wrong level of a config have no effect",
    until="vLLM gives them to the text model",
)
QUANTIZATION_CONFIG = Patch(
    "vllm.config:VllmConfig",
    "_get_quantization_config",
    why="vLLM refuses variants that our kernels take, before it knows the model's class",
    until="a model can accept a checkpoint's quantization",
)
GDN_WARMUP = Patch(
    "vllm.model_executor.warmup.qwen_triton_warmup",
    "_is_qwen_gdn_layer",
    why="vLLM compiles its GDN kernels for any layer that has stock's attributes",
    until="the warm-up asks a layer's backend",
)

# While stock's constructor builds one of our models.
DECODER_LAYER = Patch(
    _MODEL, "Qwen3_5DecoderLayer", why="our forward pass, on its parameters", until=_TAKES_CLASSES
)
NORM = Patch(
    _MODEL, "Qwen3_5RMSNorm", why="stock's needs Triton, and refuses float32", until=_TAKES_CLASSES
)
LOGITS_PROCESSOR = Patch(
    _MODEL,
    "LogitsProcessor",
    why="our LM head; vLLM's hook for layers would change every model",
    until=_TAKES_CLASSES,
)
ATTENTION = Patch(
    "vllm.model_executor.models.qwen3_next",
    "Attention",
    why="our backend and direct path, for the text layers alone",
    until=_TAKES_CLASSES,
)
FUSED_ALL_REDUCE = Patch(
    _MODEL,
    "flashinfer_trtllm_fused_allreduce_norm",
    why="with it, stock's modules leave their all-reduce to a norm, and ours choose in each step",
    until=_TAKES_CLASSES,
)
MOE_BACKEND = Patch(
    "vllm.config.kernel:KernelConfig",
    "moe_backend",
    why="the other backends reorder w13 at load, keeping its shape, and Triton's does not",
    until="our layers never hand the experts to vLLM",
)
QUANT_CONFIG = Patch(
    "vllm.config:VllmConfig",
    "quant_config",
    why="vLLM's layers ask it for their parameters, which our kernels need in our layouts",
    until="a model can choose its layers' quantization methods",
)
GDN_VARIABLES = Patch(
    _GDN_MODULE,
    "envs",
    why="stock's layer refuses batch invariance with drafts, which our kernels have",
    until="it leaves that refusal to its backend",
)

# On each GDN layer that our kernels prefill.
_PER_LAYER = "a model can choose a GDN layer's backend, which then states these"
GDN_BACKEND = Patch(
    _GDN,
    "get_attn_backend",
    why="a backend in vLLM's registry would change every GDN model",
    until=_PER_LAYER,
)
GDN_CHECKPOINTS = Patch(
    _GDN,
    "_checkpoint_alignment",
    why="tells the scheduler which states our prefill writes from inside a prompt",
    until=_PER_LAYER,
)
GDN_CHECKPOINT_GRID = Patch(
    _GDN,
    "requires_grid_checkpoint_alignment",
    why="FlashInfer's prefill needs one stride for a batch's checkpoints, and ours does not",
    until=_PER_LAYER,
)
GDN_PROMPT_CUTS = Patch(
    _GDN,
    "get_prefill_chunk_alignment",
    why="stock is invariant only if prompts are cut at multiples of 64, and we are anywhere",
    until=_PER_LAYER,
)

# On each GDN layer whose states have rings.
_OWN_PAGE = "a model can choose the class of its GDN layers"
GDN_SHAPES = Patch(_GDN, "get_state_shape", why="a page also holds a ring", until=_OWN_PAGE)
GDN_DTYPES = GDN_SHAPES._replace(name="get_state_dtype")
GDN_VIEWS = Patch(
    _GDN, "bind_kv_cache", why="a state and its ring are one state to vLLM", until=_OWN_PAGE
)
GDN_DRAFT_SLOTS = Patch(
    _GDN, "get_kv_cache_config", why="a draft needs no state of its own", until=_OWN_PAGE
)

# On the config of an engine that our layers serve.
REPLAY_SSM = Patch(
    "vllm.config:CacheConfig",
    "use_replayssm",
    why="our layers have rings of their own, and vLLM's would bring its Triton kernels",
    until="vLLM asks the layers, and not its config, whether they replay",
)

# While our runner is built.
MTP_DRAFTER = Patch(
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator",
    "MTPSpeculator",
    why="our draft head; a registered method would need another name on the command line",
    until="a drafter's model can choose its own greedy tokens",
)

# While a rank samples from its own part of the vocabulary.
SAMPLE_LOGITS = Patch(
    "vllm.v1.worker.gpu.model_states.interface:ModelState",
    "compute_sample_logits",
    why="it gathers whole logits, and does not see the batch, which may need none",
    until="a custom sampler can ask for one rank's logits",
)
GRAMMAR_MASKING = Patch(
    f"{_RUNNER}:GPUModelRunner",
    "structured_outputs_worker",
    why="its buffers are as wide as the whole vocabulary",
    until=SAMPLE_LOGITS.until,
)

# While a decode step is recorded.
DRAFTS_TO_HOST = Patch(
    "vllm.v1.worker.gpu.spec_decode.utils:DraftTokensHandler",
    "set_draft_tokens",
    why="it notes the step's requests, and for a grammar copies their drafts on another stream",
    until="the runner samples and copies in separate methods",
)
STEP_OUTPUT = Patch(
    _RUNNER,
    "AsyncOutput",
    why="its copy to the host is on another stream, and into new memory each step",
    until="the runner samples and copies in separate methods",
)
GRAPH_REPLAY = Patch(
    "torch.cuda:CUDAGraph",
    "replay",
    why="CUDA cannot capture the launch of a graph, and the drafter launches its own",
    until="vLLM captures sampling and drafting itself",
)
ALL_REDUCE = Patch(
    "vllm.distributed.parallel_state:GroupCoordinator",
    "all_reduce",
    why="a collective runs between two graphs, since ranks would have to capture it together",
    until=GRAPH_REPLAY.until,
)
ALL_GATHER = ALL_REDUCE._replace(name="all_gather")

# While `bench model` counts the experts in use.
HAS_GRAPHS = Patch(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager",
    "_graphs_captured",
    why="a graph's replay runs no Python",
    until="a running engine can turn its graphs off",
)

# In the commands' engines on a GPU.
OUTPUT_WAIT = Patch(
    "vllm.v1.worker.gpu.async_utils:AsyncOutput",
    "get_output",
    why="the host's time for a step is what remains without this wait",
    until="vLLM reports the host's time",
)

# In a worker of the CPU platform.
CPU_GDN = Patch(
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention",
    "cpu_gdn_attention_core",
    why="stock's needs C++ kernels and bf16",
    until=_CPU_WHEEL,
)
CPU_LINEAR = Patch(
    f"{_LAYERS}.utils",
    "dispatch_cpu_unquantized_gemm",
    why="with AMX or AVX-512 BF16, vLLM repacks weights with kernels that the wheel lacks",
    until=_CPU_WHEEL,
)
CPU_LM_HEAD = CPU_LINEAR._replace(owner=f"{_LAYERS}.vocab_parallel_embedding")
CPU_DRAW = Patch(
    "vllm.v1.worker.cpu.sampler:CPUSampler",
    "_sample_random",
    why="our op cuts and draws in one pass, where vLLM's two steps each take the whole vocabulary",
    until="the CPU runner asks for a `custom_sampler`",
)
CPU_INVARIANCE = Patch(
    "vllm.model_executor.determinism.batch_invariant",
    "init_batch_invariance",
    why="it would put Triton kernels behind torch's softmax, which takes rows one by one anyway",
    until="it does so on GPUs alone",
)

PATCHES = [value for value in list(globals().values()) if isinstance(value, Patch)]

# For each of our modules, the functions whose work it repeats or relies on without overriding them.
MIRRORED = {
    "qwen3_5.layer": [
        f"{_MODEL}:Qwen3_5Model.forward",
        "vllm.models.qwen3_5.nvidia.mtp:Qwen3_5MultiTokenPredictor.forward",
        "vllm.model_executor.models.qwen3_next:Qwen3NextAttention",
    ],
    "qwen3_5.moe": ["vllm.model_executor.models.qwen3_next:Qwen3NextSparseMoeBlock"],
    "qwen3_5.ranks": [
        f"{_LAYERS}.fused_allreduce_gemma_rms_norm:_can_use_flashinfer",
        f"{_LAYERS}.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm",
    ],
    "qwen3_5.gdn": [
        f"{_GDN}.forward_cuda",
        f"{_GDN}._forward_core",
        f"{_LAYERS}.mamba.checkpoint:MambaPrefillCheckpointBuilder",
    ],
    "qwen3_5.gdn_backend": [
        "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder.update_block_table",
        "vllm.v1.worker.gpu.attn_utils:build_attn_metadata",
    ],
    "qwen3_5.gdn_rings": [
        "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext",
        "vllm.v1.core.single_type_kv_cache_manager:MambaManager",
    ],
    "qwen3_5.loading": [
        "vllm.model_executor.models.utils:AutoWeightsLoader",
        f"{_LAYERS}.fused_moe.routed_experts:RoutedExperts.load_weights",
    ],
    "sampling.samplers": [
        "vllm.v1.worker.gpu.sample.states:SamplingStates",
        "vllm.v1.worker.gpu.sample.logit_bias:_bias_kernel",
        "vllm.v1.worker.gpu.sample.penalties:_penalties_kernel",
        "vllm.v1.worker.gpu.sample.bad_words:_bad_words_kernel",
        "vllm.v1.worker.gpu.sample.gumbel:gumbel_noised_argmax",
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler:_gather_draft_sampled_kernel",
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils:_rejection_kernel",
    ],
    "verdict": [f"{_GDN}.maybe_disable_tp"],
    "steady.runner": [
        f"{_RUNNER}:GPUModelRunner.execute_model",
        f"{_RUNNER}:GPUModelRunner.update_requests",
        f"{_RUNNER}:GPUModelRunner.prepare_attn",
        f"{_RUNNER}:GPUModelRunner.sample",
        "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker",
        "vllm.v1.core.sched.output:SchedulerOutput",
        "vllm.v1.worker.gpu.sample.sampler:Sampler",
        "vllm.v1.worker.gpu.async_utils:AsyncOutput",
    ],
    "cpu_platform.runner_ops": [
        "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p",
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner",
    ],
    # A new setting may need a rule.
    "rules": [
        "vllm.config:VllmConfig",
        "vllm.config:CacheConfig",
        "vllm.config:SpeculativeConfig",
        "vllm.config:ParallelConfig",
        "vllm.config:AttentionConfig",
    ],
}
