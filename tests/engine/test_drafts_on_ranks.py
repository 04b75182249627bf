"""Our GPU runner on two ranks, without a GPU. `test_nodes.py` has the same on one."""

import pytest

from tests import language, training
from tests.engine import draft_traffic as traffic
from tests.engine.harness import ON_GPU, Truth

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
