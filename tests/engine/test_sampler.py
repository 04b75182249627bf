"""Our sampler in vLLM's GPU runner. The probe checks each step against vLLM's own kernels."""

import re
from itertools import pairwise

import pytest
import torch

from model_patches.checkpoints import write_random_checkpoint
from tests.engine.harness import ON_GPU, Truth, float32_config, run_engine, sequences
from tests.engine.variants import write_drafter

vllm = pytest.importorskip("vllm")
pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(vllm.__version__.startswith("0.35."), reason="vLLM's sampler stays"),
]

NEW, FEW = 40 if ON_GPU else 6, [10, 20, 30]
CARD = {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "seed": 1}
# The third prompt takes two steps, and the last request takes over another's slot.
PROMPTS = sequences(9, 1, 70, 5)
OPTIONS = [
    CARD | {"logit_bias": [[200, 3.0], [7, 2.5]], "temperature": 0.3, "min_p": 0.01},
    {"temperature": 0, "min_tokens": NEW, "stop_token_ids": list(range(99))},
    {"seed": -2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "temperature": 0.1},
    {
        "seed": 3,
        "allowed_token_ids": FEW,
        "bad_words": [[10, 10], [20, 20], [30, 30], [10, 20, 30]],
    },
]
# Not the kernel of log-probabilities, which vLLM compiles for each count of them.
SAMPLING_KERNEL = re.compile("topp|ranks|gumbel|reject|sample|bincount|penalt|bias|bad_words|write")
TRACE = [2, 4, 6]
TRACED = {"trace_decode_token_ids": TRACE, "max_tokens": len(TRACE)}
LONG_TRACE = {"trace_decode_token_ids": TRACE * 4, "max_tokens": 4 * len(TRACE)}
SEEDED = {"seed": 5, "top_k": 3, "max_tokens": 12}
DRAFTING = {
    "greedy": {},
    "probabilistic": {"draft_sample_method": "probabilistic"},
    "synthetic": {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5},
}


def sampled(prompts, options):
    return "sampled", {"prompts": prompts, "options": [{"max_tokens": NEW} | o for o in options]}


@pytest.mark.parametrize(
    "drafts",
    ["greedy", *(pytest.param(name, marks=pytest.mark.gpu) for name in list(DRAFTING)[1:])],
)
def test_every_option_in_one_batch(tmp_path, drafts):
    source = write_random_checkpoint(tmp_path / "model", float32_config(), dtype=torch.bfloat16)
    folder = write_drafter(source, tmp_path / "drafter")
    interpreted = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "-1"}
    (*results, (alone,), (beside_a_trace, _), (taken,)), _, log = run_engine(
        folder,
        [
            *[sampled(PROMPTS, OPTIONS)] * ON_GPU,
            ("compare_from_now_on", {}),
            sampled(PROMPTS, OPTIONS),
            ("drafts", {}),
            ("mask_odd_tokens", {}),
            ("preempt_at", {"step": 6}),
            # vLLM's sampler draws the first tokens of both, which ours must then count.
            sampled(PROMPTS[:2], [OPTIONS[2] | {"max_tokens": 24}, TRACED]),
            ("compared", {}),
            sampled(PROMPTS[:1], [SEEDED]),
            sampled(PROMPTS[:2], [SEEDED, TRACED | LONG_TRACE]),
            ("paths_taken", {}),
        ],
        engine="tests.engine.sampling_probe:SamplingProbe",
        environment={"VLLM_USE_COREX_STEADY_STEPS": "0"} | ({} if ON_GPU else interpreted),
        speculative_config={"method": "mtp", "num_speculative_tokens": 3} | DRAFTING[drafts],
        dtype="float32",
        max_num_seqs=3,
        max_num_batched_tokens=64,
        disable_log_stats=False,
    )
    *first, _, answers, (drafted, accepted), _, _, masked, compared = results
    assert {path for step, path, _ in taken if step == "sampling"} == {"corex.sample", "vLLM"}
    assert log.count("vLLM's sampler takes some requests: they replay a trace") == 1
    assert compared["rows"] > 4 * NEW and compared["without a token"] and compared["resumed"]
    assert 0 < accepted < drafted
    assert Truth(folder).of_answers(answers).max() < 1e-4
    assert masked[1]["tokens"][-3:] == TRACE
    assert beside_a_trace["tokens"] == alone["tokens"]
    assert beside_a_trace["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-4)
    if drafts != "synthetic":  # which accepts any token
        few = answers[3]["tokens"][-NEW:]
        assert set(few) <= set(FEW) and all(one != other for one, other in pairwise(few))
        assert all(token % 2 == 0 for token in masked[0]["tokens"][-24:])
    if first:
        assert [a["tokens"] for a in first[0]] == [a["tokens"] for a in answers]
        compiled = re.findall(r"during inference: (\w+)", log.partition("comparing from now on")[0])
        assert not list(filter(SAMPLING_KERNEL.search, compiled))
