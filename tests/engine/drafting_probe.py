"""An engine that is stepped by hand, to record what became of each request's drafts."""

from collections import defaultdict
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tests.engine.probe import Probe, answer_of


def _params(request):
    options = {"temperature": 0, "logprobs": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
    if grammar := request.get("grammar"):
        options["structured_outputs"] = StructuredOutputsParams(**grammar)
    return SamplingParams(**options | request["options"])


class DraftingProbe(Probe):
    def __init__(self, model, options):
        super().__init__(model, options)
        self.scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler

    def run(self, requests, squeeze=False):
        """Answers named requests, each with a `prompt`, `options` and perhaps a `grammar`.

        One with `after` arrives when that other has ended, and without a prompt goes on from it.
        With `squeeze` the cache runs out of blocks while they decode, until one is preempted.
        An answer's `steps` are (tokens so far, drafts verified, tokens sampled).
        """
        engine, pool = self.llm.llm_engine, self.scheduler.kv_cache_manager.block_pool
        states, names, answers, steps, held = {}, {}, {}, defaultdict(list), []
        update = self.scheduler.update_from_output

        def admit(after):
            for name, request in requests.items():
                if request.get("after") == after:
                    prompt = request.get("prompt") or answers[after]["tokens"]
                    key = engine.add_request(name, {"prompt_token_ids": prompt}, _params(request))
                    states[name], names[key] = self.scheduler.requests[key], name

        def recording_update(plan, output):
            verified = getattr(output, "num_verified_tokens_per_req", None)
            for row, key in enumerate(output.req_ids):
                state, sampled = states[names[key]], len(output.sampled_token_ids[row])
                drafts = len(plan.scheduled_spec_decode_tokens.get(key, ()))
                if sampled and not state.is_finished():
                    count = drafts if verified is None else int(verified[row])
                    steps[names[key]].append((state.num_tokens, count, sampled))
            return update(plan, output)

        self.cancel()  # The last run may have left steps in flight.
        assert self.llm.reset_prefix_cache()
        admit(None)
        with mock.patch.object(self.scheduler, "update_from_output", recording_update):
            while engine.has_unfinished_requests():
                for output in engine.step():
                    name, (completion,) = output.request_id, output.outputs
                    answers[name] = answer_of(output) | {"text": completion.text}
                    answers[name]["ending"] = completion.finish_reason, completion.stop_reason
                    admit(name)
                if any(state.num_preemptions for state in states.values()):
                    pool.free_blocks(held)
                    held = []
                elif squeeze and all(state.num_output_tokens for state in states.values()):
                    held += pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(held)
        return {
            name: answer | {"steps": steps[name], "preemptions": states[name].num_preemptions}
            for name, answer in answers.items()
        }

    def read_by_drafter(self, prompt):
        """The target's auxiliary hidden states for a prompt, as the drafter gets them."""
        drafter, seen = self._own_runner().speculator, []
        propose = drafter.propose

        def recording(batch, metadata, slots, last, auxiliary, *rest, **options):
            seen.append([states[: batch.num_tokens].float().tolist() for states in auxiliary])
            return propose(batch, metadata, slots, last, auxiliary, *rest, **options)

        with mock.patch.object(drafter, "propose", recording):
            self.generate([prompt], 2)
        return seen[0]

    def drafted_from_heads(self):
        """For heads that a trainer loads, how often the draft head finds the best token."""
        runner, shares = self._own_runner(), []
        drafter, head = runner.speculator, runner.model.lm_head.weight
        own = head[: drafter.vocab_size].clone()
        states = torch.randn(64, head.shape[1], generator=torch.manual_seed(0)).to(head)
        for weight in -own, own:
            with torch.no_grad():
                runner.model.load_weights([("lm_head.weight", weight)])
            self.generate([[1, 2, 3]], 1)
            best = (states.double() @ weight.double().T).argmax(1)
            shares.append((drafter.sample_draft(states) == best).float().mean().item())
        return shares

    def make_tokens_dear(self):
        """A tiny model verifies drafts for nothing, so adaptive verification would drop none."""
        costs = [(tokens, 1 + tokens / 20) for tokens in range(1, 513)]
        self._own_runner().adaptive_verification.set_cost_curves([(1, 0)], costs)

    def slots_for_drafts(self):
        groups = self.scheduler.kv_cache_config.kv_cache_groups
        return max(getattr(g.manager_config.params, "num_speculative_blocks", 0) for g in groups)
