"""The tests' engine, with greedy batches that may mix adapters, and its count of drafts."""

from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.engine.probe import Probe, answer_of


class BatchProbe(Probe):
    def answers(self, prompts, new, adapters=None):
        """Greedy answers as one batch. `adapters` has a folder or None for each prompt."""
        requests = adapters and [path and LoRARequest("adapter", 1, path) for path in adapters]
        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(temperature=0, max_tokens=new, logprobs=0, ignore_eos=True),
            lora_request=requests,
            use_tqdm=False,
        )
        return [answer_of(output) for output in outputs]

    def sampled(self, prompts, options):
        """Answers as one batch, each with sampling options of its own."""
        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(logprobs=0, ignore_eos=True, **each) for each in options],
            use_tqdm=False,
        )
        return [answer_of(output) for output in outputs]

    def rescore(self, prompt, new):
        """A greedy answer, and the log-probabilities that its tokens get as a prompt."""
        (answer,) = self.answers([prompt], new)
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = self.llm.generate(
            {"prompt_token_ids": answer["tokens"]}, params, use_tqdm=False
        )
        steps = zip(output.prompt_logprobs[-new:], answer["tokens"][-new:], strict=True)
        return answer["logprobs"], [step[token].logprob for step, token in steps]

    def drafts(self):
        """How many tokens were drafted, and how many accepted."""
        values = {metric.name: getattr(metric, "value", None) for metric in self.llm.get_metrics()}
        return [values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]
