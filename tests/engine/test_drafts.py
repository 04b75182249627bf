"""Every way to draft, where drafts are known to go wrong. On a GPU the engines start together."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest
import torch
import transformers

from model_patches.checkpoints.drafters import drafter_config, write_random_drafter
from model_patches.tools.compare.process import plugin_report
from tests import language, training
from tests.engine import draft_traffic as traffic
from tests.engine.draft_traffic import BLOCK, LONGEST, SLOW
from tests.engine.harness import INVARIANT_OPS, ON_GPU, Truth

pytestmark = [pytest.mark.engine, traffic.NEEDS_DRAFTERS]

DRAFTS = 3
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}
LOOKUPS = {
    "suffix adaptive": {
        "method": "suffix",
        "num_speculative_tokens": 7,
        "enable_adaptive_verification": True,
        "suffix_decoding_max_tree_depth": 4,
        "suffix_decoding_corpus_tokens": 4096,
    },
}
if not ON_GPU:  # A GPU has time for eight engines, and for n-grams in `test_speculation`.
    LOOKUPS["ngram_gpu"] = {"method": "ngram_gpu", "num_speculative_tokens": 7}
    LOOKUPS["ngram_gpu"] |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    LOOKUPS["mtp adaptive"] = MTP | {"enable_adaptive_verification": True}
RANDOM = {"dflash": 15, "eagle3": 7, "draft_model": 4}  # drafts a step
SCREENING = "mtp invariant" if ON_GPU else "mtp"  # A GPU has no cheap draft head in float32.
PROMPT = language.text(40, 0)
INVARIANT = {"environment": {"VLLM_BATCH_INVARIANT": "1"}, "dtype": "auto" if ON_GPU else "float32"}


def engines(*names):
    marked = [pytest.param(name, marks=[] if name == "mtp" else SLOW) for name in names]
    return pytest.mark.parametrize("engine", marked)


def random_drafter(method, folder):
    """Its drafts are accepted by chance, whatever they are, and then scored as the target's."""
    if method == "draft_model":
        config = drafter_config("dflash", training.DENSE, architectures=["Qwen3ForCausalLM"])
        del config["dflash_config"], config["block_size"]
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config)).save_pretrained(folder)
    else:
        layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]} if method == "eagle3" else {}
        config = drafter_config(method, training.DENSE, **layers)
        config.get("dflash_config", {})["target_layer_ids"] = [0, 1]
        write_random_drafter(folder, config)
    count = RANDOM[method]
    return {
        "method": method,
        "model": str(folder),
        "num_speculative_tokens": count,
        # It takes float32. Interpreted it is slow, but the CPU's own is only causal.
        "attention_backend": "TRITON_ATTN" if ON_GPU or method == "dflash" else None,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [(1 - 1 / count) ** (i + 1) for i in range(count)],
    }


class Run(NamedTuple):
    answers: dict
    others: dict  # the results of its further calls
    paths: set
    log: str

    def of(self, hazard):
        return [answer for name, answer in self.answers.items() if re.match(hazard, name)]


def run_engine(name, folder, root):
    variants = 6 if ON_GPU else 2 if name in (*RANDOM, *LOOKUPS) else 3
    together = traffic.traffic(variants)
    if name not in RANDOM:  # A grammar refuses drafts that are accepted by chance.
        together |= traffic.grammars(4 if ON_GPU else 1)
    runs = [{"requests": together}, {"requests": traffic.just_past_a_block()}]
    runs.append({"requests": traffic.crowd(variants), "squeeze": True})
    alone = [{"requests": traffic.in_turn(together)}] * ON_GPU
    calls = {"make_tokens_dear": {}} if "adaptive" in name else {}
    calls |= {"read_by_drafter": {"prompt": PROMPT}} if name in ("dflash", "eagle3") else {}
    calls |= {"drafted_from_heads": {}} if name == SCREENING else {}
    calls["slots_for_drafts"] = {}
    drafts = random_drafter(name, root / name) if name in RANDOM else LOOKUPS.get(name)
    drafts = drafts or (MTP if name.startswith("mtp") else None)
    everything = [*calls.items(), *[("run", each) for each in runs + alone], ("paths_taken", {})]
    options = INVARIANT if "invariant" in name else {}
    (*results, (taken,)), _, log = traffic.start(folder, everything, drafts, **options)
    answers = {}
    for result in results[len(calls) :]:
        answers |= {f"{key} alone" if key in answers else key: v for key, v in result.items()}
    paths = {path for _, path, _ in taken}
    return Run(answers, dict(zip(calls, results, strict=False)), paths, plugin_report(log))


def without_drafts(engine):
    return "plain invariant" if "invariant" in engine else "plain"


@pytest.fixture(scope="module")
def runs(request, trained, tmp_path_factory):
    """Gives an engine's `Run`. Only those of the chosen tests start."""
    root = tmp_path_factory.mktemp("drafters")
    with ThreadPoolExecutor(8) as pool:

        @cache
        def started(name):
            return pool.submit(run_engine, name, trained, root)

        if ON_GPU:
            items = [item for item in request.session.items if item.module is request.module]
            names = {item.callspec.params["engine"] for item in items}
            for name in names | {without_drafts(name) for name in names - set(RANDOM)}:
                started(name)
        yield lambda name: started(name).result()


@pytest.fixture(scope="module")
def truth(trained):
    return Truth(trained)


def steps_of(answers):
    return [step for answer in answers for step in answer["steps"]]


def assert_mixed(answers):
    steps = steps_of(answers)
    assert any(sampled > 1 for _, _, sampled in steps), "no draft was accepted"
    assert any(sampled <= drafts for _, drafts, sampled in steps), "no draft was rejected"


def assert_as_without_drafts(runs, engine, hazard):
    plain = runs(without_drafts(engine)).answers
    answers = {k: v for k, v in runs(engine).answers.items() if re.match(hazard, k)}
    for name, answer in answers.items():
        for part in "tokens", "text", "ending":
            assert answer[part] == plain[name][part], name
        apart = torch.tensor(answer["logprobs"]) - torch.tensor(plain[name]["logprobs"])
        assert not apart.any() if "invariant" in engine else apart.abs().max() < 1e-4, name
    return list(answers.values())


def ends_among_accepted_drafts(answer):
    before, _, sampled = answer["steps"][-1]
    return before + sampled > len(answer["tokens"])


HAZARDS = engines("mtp", "mtp invariant")


@HAZARDS
def test_a_hit_on_a_state_from_among_accepted_drafts(runs, engine):
    assert_mixed(assert_as_without_drafts(runs, engine, "cache"))
    steps = steps_of(runs(engine).of(r"cache \d first"))
    assert any(before <= BLOCK < before + sampled - 1 for before, _, sampled in steps)
    assert all(answer["cached"] >= BLOCK for answer in runs(engine).of(r"cache \d hit"))


@HAZARDS
def test_a_prompt_that_ends_just_past_a_block(runs, engine):
    assert_mixed(assert_as_without_drafts(runs, engine, "block"))
    hits = runs(engine).of(r"block \d hit")
    assert [answer["cached"] for answer in hits] == [BLOCK] * 3
    assert runs(engine).answers["block 0 hit"]["steps"][0][1] == DRAFTS, "it was not padded"


def assert_a_grammar_overruled_drafts(answers):
    """vLLM may cut such drafts before it verifies them."""
    counts = [sampled for answer in answers for _, _, sampled in answer["steps"][1:-1]]
    assert min(counts) < DRAFTS < max(counts)


def starts_among_accepted_drafts(answer, mark):
    place = 1 + answer["tokens"].index(*language.encode(mark), answer["steps"][0][0])
    return any(before < place < before + sampled for before, _, sampled in answer["steps"])


@HAZARDS
def test_a_json_schema_after_a_thought(runs, engine):
    answers = assert_as_without_drafts(runs, engine, "json")
    assert_a_grammar_overruled_drafts(answers)
    assert any(starts_among_accepted_drafts(answer, "</think>") for answer in answers)
    assert all(traffic.checked_calls("json", answer["text"]) for answer in answers)


@HAZARDS
def test_a_tool_call(runs, engine):
    answers = assert_as_without_drafts(runs, engine, "tool")
    assert_a_grammar_overruled_drafts(answers)
    assert any(starts_among_accepted_drafts(answer, "<tool_call>") for answer in answers)
    assert all(traffic.checked_calls("tool", answer["text"]) for answer in answers)


@HAZARDS
def test_stop_strings_and_tokens(runs, engine):
    assert_mixed(assert_as_without_drafts(runs, engine, "stop"))
    for kind, stops in ("string", traffic.STOPS), ("token", traffic.STOP_TOKENS):
        stopped = [a for a in runs(engine).of(rf"stop \d {kind}") if a["ending"][1] in stops]
        assert any(map(ends_among_accepted_drafts, stopped)), kind


@HAZARDS
def test_preemption(runs, engine):
    answers = assert_as_without_drafts(runs, engine, "preemption")
    assert_mixed([answer for answer in answers if answer["preemptions"]])


@HAZARDS
def test_max_tokens(runs, engine):
    answers = assert_as_without_drafts(runs, engine, "max_tokens")
    assert_mixed(answers)
    assert all(answer["ending"][0] == "length" for answer in answers)
    assert any(map(ends_among_accepted_drafts, answers))


@HAZARDS
def test_max_model_len(runs, engine):
    answers = assert_as_without_drafts(runs, engine, "max_model_len")
    assert_mixed(answers)
    assert all(len(answer["tokens"]) == LONGEST for answer in answers)
    assert any(before + DRAFTS >= LONGEST for a in answers for before, _, _ in a["steps"][1:])


@engines("mtp", "mtp invariant", *LOOKUPS, *RANDOM)
def test_our_layers_verify_and_the_log_says_whose_draft(runs, engine):
    run = runs(engine)
    if "invariant" in engine:
        assert run.paths >= INVARIANT_OPS - {"corex.fused_moe, invariant"} | {"corex.gdn_verify"}
    else:
        assert run.paths >= {"corex.gdn_replay", "corex.gdn_prefill", "corex.attention_prefill"}
        assert "corex.gdn_verify" not in run.paths and run.others["slots_for_drafts"] == 0
    assert not run.paths & {"vLLM", "torch"}
    assert ("the MTP drafter runs on our layers" in run.log) == engine.startswith("mtp")
    assert (f"the drafter ({engine}) runs on vLLM's layers" in run.log) == (engine in RANDOM)
    assert ("corex.best_rows" in run.paths) == (engine in (SCREENING, "mtp invariant"))
    if engine in ("mtp", "mtp invariant"):
        assert "played" in run.paths and "sampling is not played" not in run.log
    if ON_GPU or engine not in RANDOM:
        is_steady = "adaptive" not in engine
        assert ("reused" in run.paths) == is_steady
        assert is_steady or not ON_GPU or "a decode step is not played from a" in run.log


@engines(SCREENING)
def test_the_draft_head_follows_new_weights(runs, engine):
    assert min(runs(engine).others["drafted_from_heads"]) > 0.9


@engines(*LOOKUPS)
def test_unequal_counts_of_drafts_change_no_answer(runs, engine):
    answers = assert_as_without_drafts(runs, engine, "")
    assert_mixed(answers)
    counts = {drafts for _, drafts, _ in steps_of(runs(engine).of("cache|block|preemption"))}
    assert len(counts) > (2 if "adaptive" in engine else 1)  # An n-gram gives all drafts or none.


@engines("mtp", *RANDOM)
def test_log_probabilities_are_transformers(runs, truth, engine):
    answers = runs(engine).of("(?!json|tool)")  # vLLM's are of the masked logits.
    assert_mixed(answers)
    assert any(answer["cached"] for answer in answers)
    assert max(sampled for _, _, sampled in steps_of(answers)) == 1 + RANDOM.get(engine, DRAFTS)
    assert truth.of_answers(answers).max() < 1e-4


@engines("dflash", "eagle3")
def test_the_drafter_reads_transformers_hidden_states(runs, truth, engine):
    expected = truth.hidden_states(PROMPT)[engine == "dflash" : 3]
    read = torch.tensor(runs(engine).others["read_by_drafter"])
    torch.testing.assert_close(read, expected, rtol=1e-4, atol=1e-4)
