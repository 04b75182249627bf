"""The commands' vLLM engine, with the tests' further requests. Runs in a subprocess."""

from functools import partial
from importlib import import_module

from PIL import Image
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from model_patches import flags, paths
from model_patches.plugin import register
from model_patches.tools.compare.vllm_engine import VllmEngine


def describe(model):
    experts = [m for m in model.modules() if hasattr(m, "w13_weight")]
    storages = {p.untyped_storage().data_ptr() for p in model.parameters()}
    held = [v for m in model.modules() for v in vars(m).values() if hasattr(v, "untyped_storage")]
    backend = getattr(experts[0].quant_method, "unquantized_backend", None) if experts else None
    return {
        "backend": backend and backend.name,
        "largest_other_tensor": max(
            [
                t.numel()
                for t in held
                if t.untyped_storage().data_ptr() not in storages and t.dim() == 2
            ],
            default=0,
        ),
    }


def cache_scales(model):
    layers = [module for module in model.modules() if hasattr(module, "_k_scale")]
    return [[m.kv_cache_dtype, m._k_scale.item(), m._v_scale.item()] for m in layers]


def shapes(model):
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}


def start_again(values, _model):
    vars(flags).update(values)
    paths.taken.clear()


def answer_of(output):
    completion = output.outputs[0]
    steps = zip(completion.logprobs or [], completion.token_ids, strict=bool(completion.logprobs))
    return {
        "tokens": [*output.prompt_token_ids, *completion.token_ids],
        "logprobs": [step[token].logprob for step, token in steps],
        "cached": output.num_cached_tokens,
    }


class Probe(VllmEngine):
    def __init__(self, model, options):
        register()  # vLLM then registers a second time
        adapter = options.pop("adapter", None)
        if options.pop("ordered_lora", False):  # vLLM's kernels otherwise add with atomics.
            import_module("vllm.lora.ops.triton_ops.utils").is_batch_invariant = True
        super().__init__(model, options)
        if adapter:
            generate, request = self.llm.generate, LoRARequest("adapter", 1, adapter)
            self.llm.generate = lambda *args, **more: generate(*args, lora_request=request, **more)

    def answer(self, prompt, new, image=None, forced=None):
        """One greedy or forced answer, with the log-probabilities of its new tokens."""
        request = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if image:
            request["multi_modal_data"] = {"image": Image.open(image)}
        params = SamplingParams(
            temperature=0,
            max_tokens=new,
            logprobs=0,
            ignore_eos=True,
            trace_decode_token_ids=forced,
        )
        (output,) = self.llm.generate([request], params, use_tqdm=False)
        return answer_of(output)

    def drop_adapter(self):
        del self.llm.generate

    def set_flags(self, values):
        """Also forgets the paths taken and the prompts cached so far."""
        self.llm.apply_model(partial(start_again, values))
        self.llm.reset_prefix_cache()

    def auxiliary_states(self, prompt, layers):
        """What enters these layers, as the model would give it to a drafter."""
        model, seen = self._own_runner().get_model(), []

        def keep(_module, _inputs, outputs):
            seen.append([states[: len(prompt)].tolist() for states in outputs[1]])
            return outputs[0]

        model.set_aux_hidden_state_layers(tuple(layers))
        with model.register_forward_hook(keep):
            self.generate([prompt], 1)
        model.set_aux_hidden_state_layers(())
        return seen[0]

    def describe(self):
        return self.llm.apply_model(describe)[0]

    def shapes(self):
        return self.llm.apply_model(shapes)

    def cache_scales(self):
        return self.llm.apply_model(cache_scales)[0]
