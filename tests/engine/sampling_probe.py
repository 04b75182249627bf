"""An engine in which vLLM's own kernels repeat each step of our sampler, on the same state."""

import os
from collections import Counter
from itertools import count
from unittest import mock

import torch

if os.environ.get("TRITON_INTERPRET"):
    from tests.engine.interpreted_probe import InterpretedProbe as Base
else:
    from tests.engine.batch_probe import BatchProbe as Base

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

import corex_ops
from model_patches.engine.sampling.grammar import Grammar
from tests.engine.probe import answer_of


def _by_vllm(sampler, logits, batch):
    """Each row's processed logits, and the token that its noise gives."""
    slots, places, states = (
        batch.expanded_idx_mapping,
        batch.expanded_local_pos,
        sampler.sampling_states,
    )
    fed = batch.input_ids, batch.positions, batch.logits_indices
    ids, positions = gather_draft_sampled(*fed, slots, places, sampler.req_states.prefill_len.gpu)
    mapping = slots, batch.idx_mapping, batch.idx_mapping_np
    lengths = batch.seq_lens_cpu_upper_bound.numpy()
    processed = sampler.apply_sampling_params(logits, *mapping, positions, ids, places, lengths)
    noise = states.temperature.gpu, states.seeds.gpu, positions
    return processed.float(), gumbel_sample(processed, slots, *noise, False, False)


def _assert_alike(ours, theirs, requests):
    for name in "sampled_token_ids", "num_sampled", "num_rejected":
        one, other = (getattr(output, name).cpu()[requests] for output in (ours, theirs))
        if one.dim() == 2:
            counts = torch.arange(one.shape[1]) < ours.num_sampled.cpu()[requests, None]
            one, other = one[counts], other[counts]
        torch.testing.assert_close(one, other)


class SamplingProbe(Base):
    def __init__(self, model, options):
        super().__init__(model, options)
        core = self.llm.llm_engine.engine_core.engine_core
        self.sampler = core.model_executor.driver_worker.worker.model_runner.sampler
        self.seen = Counter()

    def compare_from_now_on(self):
        print("comparing from now on", flush=True)
        self._run, self.sampler.run = self.sampler.run, self._run_both

    def _run_both(self, logits, batch, stock, **drafts):
        sampler, op, ours = self.sampler, corex_ops.sample, []

        def keeping_rows(logits, **arguments):
            processed = torch.empty_like(logits, dtype=torch.float32)
            outputs = op(logits, **arguments | {"processed": processed})
            ours.extend([processed, outputs[3]])
            return outputs

        with mock.patch.object(corex_ops, "sample", keeping_rows):
            output = self._run(logits, batch, stock, **drafts)
        if sampler.graph_key(batch) is None:
            return output
        logits = sampler._masked(logits)
        (processed, tokens), (expected, drawn) = ours, _by_vllm(sampler, logits, batch)
        # Beside a request with top-p, vLLM also drops the tokens whose probability underflows.
        floor = expected.amax(1, keepdim=True) - 80
        torch.testing.assert_close(processed.maximum(floor), expected.maximum(floor))
        if drafts.get("draft_logits") is None and drafts.get("rates") is None:
            assert torch.equal(tokens, drawn)
        # vLLM accepts a sampled request's drafts by another rule, with the same distribution.
        is_alike = (sampler.sampling_states.temperature.np[batch.idx_mapping_np] == 0) | (
            not drafts
        )
        if is_alike.any() and drafts.get("rates") is None:
            _assert_alike(output, stock(logits), is_alike)
        lengths = sampler.req_states.prefill_len.np - sampler.req_states.prompt_len.np
        self.seen["resumed"] += int(lengths[batch.idx_mapping_np].any())
        self.seen["rows"] += len(logits)
        self.seen["without a token"] += int((output.num_sampled == 0).sum())
        return output

    def compared(self):
        return self.seen

    def preempt_at(self, step):
        engine, steps = self.llm.llm_engine, count()
        take_step = engine.step

        def counted():
            if next(steps) == step:
                engine.reset_prefix_cache(reset_running_requests=True)
            return take_step()

        engine.step = counted

    def mask_odd_tokens(self):
        device, size = self.sampler.req_states.device, self.sampler.req_states.vocab_size
        bitmask = torch.full((2, -(-size // 32)), 0x55555555, dtype=torch.int32, device=device)
        self.sampler.grammar = Grammar(bitmask, torch.ones(64, dtype=torch.int32, device=device))

    def sampled(self, prompts, options):
        """JSON has no integer keys, and bad words as tokens are no argument."""
        requests = []
        for each in map(dict, options):
            words, bias = each.pop("bad_words", None), dict(each.pop("logit_bias", []))
            requests.append(SamplingParams(logprobs=2, ignore_eos=True, logit_bias=bias, **each))
            requests[-1]._bad_words_token_ids = words
        batch = [{"prompt_token_ids": prompt} for prompt in prompts]
        return list(map(answer_of, self.llm.generate(batch, requests, use_tqdm=False)))
