"""Our GPU runner on two ranks, without a GPU. `test_nodes.py` has the same on one."""

import pytest

from tests import language, training
from tests.engine import draft_traffic as traffic
from tests.engine.harness import FORGET, ON_GPU, Truth

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(ON_GPU, reason="needs the CPU platform"),
    traffic.NEEDS_DRAFTERS,
    *traffic.SLOW,
]

MTP = {"method": "mtp", "num_speculative_tokens": 3}
SAMPLED = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "seed": 5}
REQUESTS = traffic.in_turn(
    {
        "greedy": {"prompt": language.text(20, 1), "options": {"max_tokens": 30}},
        "sampled": {"prompt": language.text(23, 2), "options": {"max_tokens": 20} | SAMPLED},
    }
)


def run(folder, **options):
    calls = [("run", {"requests": REQUESTS}), ("paths_taken", {})]
    (answers, ranks), _, _ = traffic.start(folder, calls, MTP, **options)
    return answers, [{(step, path) for step, path, _ in taken} for taken in ranks]


def test_two_ranks_draft_sample_and_replay_as_one_does(trained_for_two_ranks):
    trained = trained_for_two_ranks
    (expected, _), (answers, ranks) = run(trained), run(trained, tensor_parallel_size=2)
    ours = {("draft head", "corex.best_rows"), ("sampling", "corex.sample")}
    ours |= {("step's preparation", "played"), ("step's sampling", "played")}
    assert [taken >= ours for taken in ranks] == [True, True]
    for name, answer in answers.items():
        assert answer["tokens"] == expected[name]["tokens"]
        assert answer["steps"] == expected[name]["steps"], "other drafts were accepted"
    # An accepted draft lies in each rank's half of the vocabulary.
    greedy = answers["greedy"]
    drafts = [t for at, _, count in greedy["steps"] for t in greedy["tokens"][at : at + count - 1]]
    assert min(drafts) < training.DENSE["vocab_size"] // 2 <= max(drafts)
    assert Truth(trained).of_answers(answers.values()).max() < 1e-4


def without_logprobs(requests):
    return {
        name: request | {"options": request["options"] | {"logprobs": None}}
        for name, request in requests.items()
    }


def both_ways(folder, batches, drafts=MTP):
    """Log-probabilities need whole logits. For each batch: its answers, and the paths taken when
    it asks for none."""
    calls = []
    for requests in batches:
        calls += [("run", {"requests": requests}), FORGET]
        calls += [("run", {"requests": without_logprobs(requests)}), ("paths_taken", {}), FORGET]
    results, _, _ = traffic.start(folder, calls, drafts, tensor_parallel_size=2)
    for gathered, answers, (first, second) in zip(*(results[i::5] for i in (0, 2, 3)), strict=True):
        for name, answer in answers.items():
            assert answer["tokens"] == gathered[name]["tokens"], name
            assert answer["steps"] == gathered[name]["steps"], name
        assert first == second
        yield answers, {path for step, path, _ in first if step.endswith("sampling")}


def test_offers_give_the_tokens_of_whole_logits(trained_for_two_ranks):
    def ask(text, new, **options):
        return {"prompt": language.text(9, text), "options": {"max_tokens": new} | options}

    call = traffic.grammars(1)["json 0"]
    # With these a step is too large to record, so vLLM's kernel applies the grammar.
    others = {str(i): ask(i, 32, **SAMPLED | {"top_k": 61 + i}) for i in range(4)}
    too_wide = {"few": ask(1, 24, **SAMPLED), "many": ask(2, 8, **SAMPLED | {"top_k": 65})}
    # Its steps have the shape of those that were recorded with offers.
    too_wide["any"] = ask(3, 12, temperature=2, seed=1) | {"after": "few"}
    batches = traffic.in_turn(REQUESTS | {"call": call}), others | {"call": call}, too_wide
    alone, crowded, mixed = both_ways(trained_for_two_ranks, batches)
    for answers, taken in alone, crowded:
        assert taken == {"corex.sample_offers", "played"}
        assert traffic.checked_calls("json", answers["call"]["text"])
    assert mixed[1] >= {"corex.sample", "corex.sample_offers"}


def test_offers_verify_drafts_that_were_drawn(trained_for_two_ranks):
    drafts = MTP | {"draft_sample_method": "probabilistic"}
    batch = {"sampled": REQUESTS["sampled"] | {"after": None}}
    ((answers, taken),) = both_ways(trained_for_two_ranks, [batch], drafts)
    assert taken == {"corex.sample_offers"}
    assert len({count for *_, count in answers["sampled"]["steps"]}) > 1
