"""A model on vLLM, with or without the plugin."""

from contextlib import ExitStack
from itertools import cycle, islice
from math import prod
from time import perf_counter
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from model_patches import blocks, paths
from model_patches.blocks.projection import project
from model_patches.engine import patches
from model_patches.tools.compare.engine import Engine, Output, Tokens
from model_patches.tools.op_bench.timer import Timer

_GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}
_MODEL_CARD = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
_STEPS_IN_FLIGHT = 8
_DUMMY_WEIGHTS = "model_patches.tools.compare.dummy_weights.InEachWorker"


def _paths_taken(_: object) -> list[tuple[str, str, int]]:
    return [(step, path, count) for (step, path), count in paths.taken.items()]


def _weight_bytes(model: torch.nn.Module, share_of_experts: float) -> float:
    """Each weight of the text model once, but for the embeddings and the experts not in use."""
    total = 0.0
    # A tied LM head must count, though it is the embedding's parameter.
    for name, weight in model.named_parameters(remove_duplicate=False):
        if ".experts." in name:
            # vLLM also lists the router and the shared expert there, which are no stacks.
            total += weight.nbytes * share_of_experts if weight.dim() == 3 else 0
        elif "visual." not in name and "embed_tokens." not in name:
            total += weight.nbytes
    return total


def _cache_bytes(model: Any, config: Any, keys: int) -> int:
    """For one sequence: its states, keys and values read, and its convolutions' inputs written."""
    conv_shape = model.get_mamba_state_shape_from_config(config)[0]
    conv, recurrent = model.get_mamba_state_dtype_from_config(config)[:2]
    text = config.model_config.hf_text_config
    values = text.linear_num_value_heads * text.linear_value_head_dim * text.linear_key_head_dim
    state = 2 * prod(conv_shape) * conv.itemsize + values * recurrent.itemsize
    size = 1 if "fp8" in config.cache_config.cache_dtype else config.model_config.dtype.itemsize
    head_row = text.num_key_value_heads * text.head_dim * size
    layers = text.layer_types[: text.num_hidden_layers]
    return sum(state if kind == "linear_attention" else 2 * keys * head_row for kind in layers)


def _chosen(steps: list[Any], tokens: Tokens) -> list[Any]:
    return [step[token] for step, token in zip(steps, tokens, strict=True)]


def _answer(output: Any) -> list[Any]:
    return _chosen(output.outputs[0].logprobs, output.outputs[0].token_ids)


class VllmEngine(Engine):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        if options.get("load_format") == "dummy":
            options = {"worker_extension_cls": _DUMMY_WEIGHTS} | options
        self.llm = LLM(model, **options)
        self.config = self.llm.llm_engine.vllm_config
        self._submitted: list[str] = []
        super().__init__(self.config.model_config.get_vocab_size())
        if self.config.device_config.device.type == "cuda":
            self._count_waits()

    def _count_waits(self) -> None:
        """It sees only a worker in this process."""
        wait = patches.OUTPUT_WAIT.current()

        def counted(output: Any) -> Any:
            start = perf_counter()
            try:
                return wait(output)
            finally:
                self.waited += perf_counter() - start

        patches.OUTPUT_WAIT.install(counted)

    def _run(self, prompts: list[Tokens], options: list[dict[str, Any]]) -> list[Any]:
        return self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(**_GREEDY | each) for each in options],
            use_tqdm=False,
        )

    def generate(self, prompts: list[Tokens], new: int) -> list[Tokens]:
        outputs = self._run(prompts, [{"max_tokens": new}] * len(prompts))
        return [list(output.outputs[0].token_ids) for output in outputs]

    def submit(self, prompt: Tokens, new: int, **style: bool) -> str:
        options = _GREEDY | (_MODEL_CARD if style.get("sampled") else {}) | {"max_tokens": new}
        if style.get("structured"):
            # It could end at any token, were it not for min_tokens.
            grammar = StructuredOutputsParams(regex="[a-z ]*")
            options |= {"structured_outputs": grammar, "min_tokens": new}
        request = f"timed-{len(self._submitted)}", {"prompt_token_ids": prompt}
        self._submitted.append(self.llm.llm_engine.add_request(*request, SamplingParams(**options)))
        return self._submitted[-1]

    def advance(self) -> list[Output]:
        outputs = self.llm.llm_engine.engine_core.get_output().outputs
        if any(str(each.finish_reason) == "error" for each in outputs):
            raise RuntimeError("vLLM ended a request with an error")
        self.hits |= {
            o.request_id: o.prefill_stats.num_cached_tokens for o in outputs if o.prefill_stats
        }
        return [(o.request_id, o.new_token_ids, o.finished) for o in outputs if o.new_token_ids]

    def cancel(self) -> None:
        # The finished ones too, since the engine's front has not seen their outputs.
        self.llm.llm_engine.abort_request(self._submitted, internal=True)
        self._submitted = []
        for _ in range(_STEPS_IN_FLIGHT):
            self.advance()

    def _force(self, sequences: list[Tokens], new: int) -> list[Any]:
        """Needs `enable_trace_replay`, which cannot score the prompt in the same request."""
        forced = [{"trace_decode_token_ids": s[-new:], "max_tokens": new} for s in sequences]
        return self._run([s[:-new] for s in sequences], [each | {"logprobs": 0} for each in forced])

    def score(self, sequences: list[Tokens], new: int) -> list[list[float]]:
        decoded, prompts = self._force(sequences, new), [s[:-new] for s in sequences]
        prefilled = self._run(prompts, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(prompts))
        return [
            [s.logprob for s in _chosen(prefill.prompt_logprobs[1:], prompt[1:]) + _answer(decode)]
            for prompt, prefill, decode in zip(prompts, prefilled, decoded, strict=True)
        ]

    def score_after_hit(self, text: Tokens, endings: list[Tokens], new: int) -> dict[str, Any]:
        """Each ending follows one cached block of `text`. Its last `new` tokens are scored."""
        cache = self.config.cache_config
        length = cache.mamba_block_size or cache.block_size
        if not cache.enable_prefix_caching:
            return {"skipped": "prefix caching is off"}
        if length + len(endings[0]) > self.config.model_config.max_model_len:
            return {"skipped": f"a sequence cannot outgrow a block of the cache, {length} tokens"}
        prefix = list(islice(cycle(text), length))
        sequences = [prefix + ending for ending in endings]
        self.generate([sequences[0][:-new]], 1)
        outputs = self._force(sequences, new)
        return {
            "sequences": sequences,
            "scores": [[step.logprob for step in _answer(output)] for output in outputs],
            "cached": min(output.num_cached_tokens for output in outputs),
        }

    def sample(self, prompts: list[Tokens], options: list[Any], new: int) -> dict[str, Any]:
        """The log-probabilities and ranks are those before any option has changed the logits."""
        outputs = self._run(prompts, [{"max_tokens": new, "logprobs": 0} | o for o in options])
        return {
            "sequences": [[*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs],
            "scores": [[step.logprob for step in _answer(output)] for output in outputs],
            "ranks": [[step.rank for step in _answer(output)] for output in outputs],
        }

    def paths_taken(self) -> list[list[tuple[str, str, int]]]:
        """For each rank: every step and path chosen so far, and how often."""
        return self.llm.apply_model(_paths_taken)

    def cache_tokens(self) -> int:
        return self.config.cache_config.kv_cache_size_tokens

    def memory_speed(self) -> dict[str, float]:
        torch.cuda.empty_cache()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return {"bytes_per_second": Timer(device).bytes_per_second()}

    def _own_runner(self) -> Any:
        """None unless the model runs in this process."""
        worker = getattr(self.llm.llm_engine.model_executor, "driver_worker", None)
        return worker and worker.model_runner

    def step_load(self, batch: int, keys: int) -> dict[str, float | None]:
        """A decode step's distinct experts a layer, and its bytes. None for what is not known."""
        experts, runner, moved = self.distinct_experts(batch, 16), self._own_runner(), None
        is_moe = self.config.model_config.is_moe
        if runner and not self.config.speculative_config and (experts or not is_moe):
            share = (experts or 0) / max(1, self.config.model_config.get_num_experts())
            model = runner.get_model()
            moved = _weight_bytes(model, share) + batch * _cache_bytes(model, self.config, keys)
        return {"distinct_experts": experts, "bytes": moved}

    def distinct_experts(self, batch: int, steps: int) -> float | None:
        """How many experts a layer touches in a decode step, on average. Random weights can
        collapse the routing, which flatters a time. None unless the model runs in this process."""
        if (runner := self._own_runner()) is None or not self.config.model_config.is_moe:
            return None
        counts, moe_block = [], blocks.moe_block
        tokens = batch * (1 + self.config.num_speculative_tokens)
        top_k = self.config.model_config.hf_text_config.num_experts_per_tok

        def count(logits: torch.Tensor) -> None:
            if len(logits) == tokens:
                counts.append(logits.topk(top_k).indices.unique().numel())

        def ours(x: torch.Tensor, w: blocks.MoeWeights, norm: Any, **options: Any) -> Any:
            count(project(x, [w.router], norm)[0][0])
            return moe_block(x, w, norm, **options)

        graphs = getattr(runner, "cudagraph_manager", None)
        with ExitStack() as stack:
            if graphs:
                stack.enter_context(patches.HAS_GRAPHS.applied(False, on=graphs))
            stack.enter_context(patches.replaced(blocks, "moe_block", ours))
            for module in runner.get_model().modules():
                if hasattr(module, "shared_expert_gate") and hasattr(module, "experts"):
                    hook = module.register_forward_pre_hook(lambda m, x: count(m.gate(x[0])[0]))
                    stack.enter_context(hook)
            self.generate(self.random_prompts(batch, tokens + 1), steps)
        return sum(counts) / len(counts) if counts else None
