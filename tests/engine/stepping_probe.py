"""An engine that is stepped by hand, to abort requests and to record what the scheduler does."""

from unittest import mock

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from tests.engine import media
from tests.engine.probe import Probe

_BYTES = list(range(256))  # A placeholder for pixels in an answer would mislead transformers.
_DECODED_BEFORE_ABORT = 3


def _is_due(abort, state):
    if abort == "in prefill":
        return 0 < state.num_computed_tokens < state.num_prompt_tokens
    return abort == "in decode" and state.num_output_tokens >= _DECODED_BEFORE_ABORT


def _answer(output):
    (completion,) = output.outputs
    steps = zip(completion.logprobs, completion.token_ids, strict=True)
    return {
        "tokens": [*output.prompt_token_ids, *completion.token_ids],
        "logprobs": [step[token].logprob for step, token in steps],
    }


class SteppingProbe(Probe):
    def run(self, requests):
        """Answers named requests that arrive together. Each has `new`, and perhaps `abort`.

        Gives the answers, each step's pieces of work as (first position, count), and the
        scheduler's view of each request when it was last seen.
        """
        engine = self.llm.llm_engine
        scheduler = engine.engine_core.engine_core.scheduler
        states, names, steps, answers, preempted = {}, {}, [], {}, []
        for name, request in requests.items():
            params = SamplingParams(
                temperature=0,
                max_tokens=request["new"],
                logprobs=0,
                ignore_eos=True,
                allowed_token_ids=_BYTES,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            internal = engine.add_request(name, media.for_vllm(request), params)
            states[name], names[internal] = scheduler.requests[internal], name
        schedule, preempt = scheduler.schedule, scheduler._preempt_request

        def recording_schedule(*args, **kwargs):
            plan = schedule(*args, **kwargs)
            counts = {names[key]: count for key, count in plan.num_scheduled_tokens.items()}
            steps.append({k: (states[k].num_computed_tokens - n, n) for k, n in counts.items()})
            return plan

        def recording_preempt(state, *args, **kwargs):
            preempted.append((names[state.request_id], state.num_output_tokens))
            return preempt(state, *args, **kwargs)

        with (
            mock.patch.object(scheduler, "schedule", recording_schedule),
            mock.patch.object(scheduler, "_preempt_request", recording_preempt),
        ):
            while engine.has_unfinished_requests():
                answers |= {output.request_id: _answer(output) for output in engine.step()}
                for name, state in states.items():
                    if not state.is_finished() and _is_due(requests[name].get("abort"), state):
                        engine.abort_request([name])
        endings = {
            name: {
                "status": state.status.name,
                "computed": state.num_computed_tokens,
                "decoded": state.num_output_tokens,
            }
            for name, state in states.items()
        }
        return {"answers": answers, "steps": steps, "preempted": preempted, "endings": endings}

    def counters(self):
        """Needs `disable_log_stats=False`."""
        return {m.name: m.value for m in self.llm.get_metrics() if hasattr(m, "value")}
